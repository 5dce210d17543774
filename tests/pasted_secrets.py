"""Made-up secrets in the forms in which people paste them, and look-alikes that are none. All model-written."""

import random
import string

ALNUM, HEX = string.ascii_letters + string.digits, "0123456789abcdef"

# Each holds a key where % stands.
KEY_FORMS = [
    "define('AUTH_KEY', 'k ;`%');",
    *("**API key:** %", "**API key**: `%`", "- API key: **%**", "### Token\n\n```\n%\n```", "> secret: _%_"),
    *("Your token is %.", "My API key is: %", "API key:\n%", "Here is the key for the staging server: %"),
    *("我的密钥是%，谢谢", "Der Schlüssel ist %", "The client secret (%) expires soon."),
    *('api_key: str = "%"', 'const apiKey: string = "%";', 'apiKey := "%"', 'let token: &str = "%";'),
    *("'api_key' => '%',", "api_key <- '%'", 'static const char SECRET[] = "%";', '#define API_TOKEN "%"'),
    *('os.environ["OPENAI_KEY"] = "%"', 'os.getenv("API_KEY", "%")', 'client.setApiKey("%");', "$env:API_TOKEN='%'"),
    *('headers.put("X-Api-Key", "%");', "export STRIPE_KEY_PROD=%", "ENV AUTH_TOKEN %", "SECRET_KEY_BASE: %"),
    *("--api-key %", "tool --token=% --verbose", "docker login -u me -p %", "curl -u admin:% https://api.shop.org"),
    *("Authorization: Token %", "Authorization: Basic %", "-H 'x-api-key: %'", "Cookie: session=%; Path=/"),
    *("https://api.shop.org/v1?key=%&lang=en", "Server=db;Uid=sa;Pwd=%;Encrypt=true", "DB_PASSWORD=%"),
    *("<apiKey>%</apiKey>", '<add key="ApiSecret" value="%"/>', "- name: API_KEY\n  value: %", "token: |\n  %"),
    *("<b>Token:</b> <code>%</code>", "{&quot;token&quot;: &quot;%&quot;}", "\x1b[1mtoken\x1b[0m=\x1b[32m%\x1b[0m"),
    *(
        "\\033[36mAPI\\_KEY\\033[0m = %",
        "| API key | % |",
        "| Service | Token |\n|---|---|\n| mail | none |\n| pay | % |",
    ),
    *("user,api_key,plan\nann,,free\nbob,%,pro", "NAME    SECRET\nbuild   %"),
]
PASSWORD_FORMS = [
    *(
        "We made a new password for you: %",
        "pw: %",
        "Mein Passwort lautet %",
        "mysql -u root -p% shop",
        "sshpass -p % ssh db",
    ),
    *('password: "Blue Horse %"', "mongodb+srv://bob:a/%@db.shop.org/x"),
    *(
        "DB_PASSWORD=%",
        'password = "%"',
        "My password is %",
        "**Password:** %",
        "--password %",
        '{"user": "a", "pwd": "%"}',
    ),
    *("CREATE USER app IDENTIFIED BY '%';", "<password>%</password>", "| User | Password |\n|-|-|\n| ann | % |"),
]
LINE_PREFIXES = [
    "-",
    "+",
    "> ",
    "# ",
    "// ",
    " * ",
    "09:00:01 INFO ",
    "web_1  | ",
    "2026-03-01T09:00:00Z [app] ",
    "  12: ",
]

NO_SECRETS = [
    "Send the password reset to Ann.Lee84@gmail.com please",
    '{"password": "It must be 8 characters or more!"}',
    "https://news.test/sk-hynix-q3-2024-results-hbm3e-12hi",
    "https://news.test/business/sk-Telecom-5G-2024-Q3-earnings-call",
    "The token refresh was fixed in commit 3f9a1c07be52d8846a0c9e1f7b3d5a2c8e4f6b10.",
    "Key fingerprint: SHA256:nThbg6kXUpJWGl7E1IGOCspRomTxdCARLviKw6E5SY8",
    'public_key = "MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE"',
    '{"next_page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA"}',
    "Idempotency-Key: 8e03978e-40d5-43e8-bc93-6894a57f9324",
    "token_address = 0x6B175474E89094C44Da98b954EedeAC495271d0F",
    "key = hashlib.sha256(b64decode(data)).hexdigest()",
    "secret = base64.b64encode(os.urandom(32))",
    "token = getAccessTokenFromTheCacheOrServer",
    "key: uploads/2024/03/img4k2x-final-v2.png",
    "token_url: https://login.shop.org/a1B2c3D4e5F6g7H8/oauth2",
    "password = getpass.getpass('Password: ')",
    "password = request.form['password1']",
    "password: ${DB_PASSWORD_2}",
    'password = "password123"',
    "password_hash = 5f4dcc3b5aa765d61d8327deb882cf99",
    "A password needs 8-12 characters.",
    "The keyboard's serial number is C02XK1ZJJG5H9Q4TT7AB.",
    "The key point: see https://youtu.be/dQw4w9WgXcQ1a2b3c4d5e",
    "mkdir -p build/x86_64-linux-gnu/v1.2.3",
    "| Key | Action |\n|---|---|\n| Ctrl+Shift+F12 | Open |",
    "The session ID is 550e8400-e29b-41d4-a716-446655440000.",
]


def pasted(seeds):
    """Each form with made-up values: the text, and the parts of the secret."""
    for seed in seeds:
        rng = random.Random(seed)

        def noise(count, alphabet=ALNUM, rng=rng):
            return "".join(rng.choices(alphabet, k=count))

        for form in KEY_FORMS:
            value = rng.choice(
                [noise(32), noise(40, HEX), f"{noise(14)}_{noise(12)}-{noise(9)}", f"{noise(30)}+{noise(9)}=="]
            )
            yield form.replace("%", value), [value]
        for form in PASSWORD_FORMS:
            value = f"{noise(5)}#{noise(3)}7!q{noise(2)}"
            yield form.replace("%", value), [value]
        first, second = noise(30), noise(30)
        for text in (
            f"SECRET_KEY = '{first}#$%({second}'",
            f"sk-proj-{first}\\_{second}",
            f"sk-proj-{first}\n{second}\nThanks",
            f'key = ("sk-ant-{first}"\n       "{second}")',
            f"\x1b[31msk-{first[:8]}\x1b[0m{first[8:]}{second}",
            f"hf_{first[:9]}\u200b{first[9:]}{second}",
            f"ghp\\_{first}{second}",
            f"gsk&#95;{first}{second}",
        ):
            yield text, [first, second]
        for prefix in LINE_PREFIXES:
            body = [noise(64), noise(64), noise(10) + "=="]
            lines = ["-----BEGIN " + "PRIVATE KEY-----", *body, "-----END " + "PRIVATE KEY-----"]
            yield "\n".join(prefix + line for line in lines), body
