"""The rules secret and personal-data. Every key is made up, and built from parts so that no scanner sees one."""

import json
import random
import string
from pathlib import Path

import pytest
import re2
from pasted_secrets import NO_SECRETS, pasted
from support import assistant, calling, chat, cli, found, read_jsonl, user, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.checking.parsed_row import judge_record
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.privacy import named_secrets, personal, private_keys, provider_keys
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.rules.row_settings import RowSettings

RULES = RowRules(RowSettings())


def noise(count, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(count).choices(alphabet, k=count))


def pem(kind="RSA PRIVATE KEY", fields=""):
    lines = [noise(64 + n)[:64] for n in range(3)]
    return "\n".join([f"-----BEGIN {kind}-----{fields}", *lines, "Zm9v+w==", f"-----END {kind}-----"])


def reported(record):
    return {fault.rule for fault in judge_record(record, RULES).faults} & {"secret", "personal-data"}


def redact(text):
    return rules()["personal-data"].redact(rules()["secret"].redact(text))


HEX = "0123456789abcdef"
SECRETS = [
    *("sk-" + body for body in (noise(48), "proj-" + noise(80) + "_-" + noise(70), "ant-api03-" + noise(93) + "AA")),
    *("sk-" + body for body in (noise(32, HEX), "or-v1-" + noise(64, HEX), "a1B2" * 8)),
    "hf_" + noise(34, string.ascii_letters),
    "ghp_" + noise(36),
    "github_pat_" + noise(22) + "_" + noise(59),
    "glpat-" + noise(20),
    "AKIA" + noise(16, string.ascii_uppercase + "234567"),
    "AIza" + noise(35),
    "xoxb-" + "123456789012-1234567890123-" + noise(24),
    "sk_live_" + noise(24),
    "gsk_" + noise(52),
    "npm_" + noise(36),
    "SG." + noise(22) + "." + noise(43),
    "1234567890:AA" + noise(33),
    "eyJ" + noise(33) + ".eyJ" + noise(60) + "." + noise(43),
    pem(),
    pem("OPENSSH PRIVATE KEY"),
    pem(fields="\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC," + noise(32, HEX) + "\n"),
    pem().replace("\n", " "),
    pem()[:150],
]
PERSONAL = {
    "[EMAIL]": ["ada@tides.org", "a.b+c@mail.shop.co.uk", "o'brien@shop.ie", "jürgen@müller.de", "12345@qq.com"],
    "[PHONE]": [
        *("+44 20 7946 0958", "+44 (0)20 7946 0958", "+14155552132", "+1 (415) 555-2132", "+1-415-555-2132"),
        *("+33 1 99 00 12 34", "+49 30 901820", "+91 98765 43210", "+86 138 0013 8000", "(+34) 612 345 678"),
        *("(415) 555-2132", "415-555-2132", "415.555.2132", "415 555 2132", "1-800-555-2199", "555-123-4567"),
        *("020 7946 0958", "07700 900123", "030/12345678", "01 99 00 12 34", "(02) 5550 1234", "0044 20 7946 0958"),
        *(
            "010-83288149",
            "138-0013-8000",
            "０３－１２３４－５６７８",
            "+33\xa01\xa099\xa000\xa012\xa034",
            "(11) 91234-5678",
        ),
    ],
    "[CARD]": [
        *("4111 1111 1111 1111", "4111-1111-1111-1111", "4111111111111111", "5555555555554444", "2223003122003222"),
        *("3782 822463 10005", "378282246310005", "6011111111111117", "3530111333300000", "6205 5000 0000 0000 004"),
    ],
    "[IBAN]": [
        "DE89 3704 0044 0532 0130 00",
        "GB82WEST12345698765432",
        "NO9386011117947",
        "fr1420041010050500013m02606",
    ],
}
VALUES = [(value, "[SECRET]") for value in SECRETS] + [(value, m) for m, values in PERSONAL.items() for value in values]
IN_CONTEXT = [
    ("postgres://shop:{}@db.internal:5432/orders", "tr0ub4dor", "[SECRET]"),
    ("redis://:{}@cache.shop.org", "p@ss:w0rd!", "[SECRET]"),
    ("aws_secret_access_key = {}", noise(20) + "/" + noise(19), "[SECRET]"),
    ('headers = {{"x-api-key": "{}"}}', noise(32, HEX), "[SECRET]"),
    ("DB_PASSWORD={}", "Wint3r!sLong", "[SECRET]"),
    ("Authorization: Bearer {}", noise(40), "[SECRET]"),
    ("https://hooks.slack.com/services/{}", "T01AB2CD3/B04EF5GH6/" + noise(24), "[SECRET]"),
    ("?q=key%3D{}&a=1", "ghp_" + noise(36), "[SECRET]"),
    ("Phone: {}", "4155552132", "[PHONE]"),
    ("Call me on {} today", "555-2132", "[PHONE]"),
    ("My phone number is {}.", "612 345 678", "[PHONE]"),
    ("联系{}。", "13800138000", "[PHONE]"),
    ("电话是{}，", "83288149", "[PHONE]"),
    ("Ring {} 24 hours a day", "+44 20 7946 0958", "[PHONE]"),
    ("Ring {} ext. 12", "415-555-2132", "[PHONE]"),
    ("Ring {} 9am to 5pm", "020 7946 0958", "[PHONE]"),
    ("{}(work)", "ada@shop.org", "[EMAIL]"),
    ("Ring {}x12", "415-555-2132", "[PHONE]"),
    ("Ada,{},42,London", "415-555-2132", "[PHONE]"),
    ("{} 12/29 123", "4111 1111 1111 1111", "[CARD]"),
    ("{} 123", "4111 1111 1111 1111", "[CARD]"),
    ("{} BIC COBADEFF", "BE68 5390 0754 7034", "[IBAN]"),
    ("<a href='mailto:{}'>", "ada@tides.org", "[EMAIL]"),
]
HARMLESS = [
    *("jane@example.com", "ops@mail.example.org", "a@shop.test", "(415) 555-0134", "+1 212 555 0100", "Call 555-0199"),
    *("y = W@x.data + a@b.real", "h = x@self.wq", "out = weights@inputs.float()", "q@k.mT", "z = hidden@proj.kernel"),
    *("sk-" + body for body in ("x" * 48, "...", "your-api-key-goes-right-here", "learn-compatible-estimator-2")),
    *("ghp_" + "X" * 36, "AKIAIOSFODNN7" + "EXAMPLE", "task-" + noise(30), "hf_hub_download_with_a_long_name_here"),
    *("postgres://user:password@localhost/db", "mysql://root:${DB_PASSWORD}@db.shop.org", "amqp://u:<password>@mq"),
    *("https://user:****@shop.org", "http://localhost:8080/a@b", "api_key = os.environ['OPENAI_API_KEY']"),
    *("api_key = settings.production_api_key_v2", 'access_token = "YOUR_ACCESS_TOKEN_GOES_HERE"', noise(40, HEX)),
    "It starts with -----BEGIN RSA PRIVATE KEY----- and ends with -----END RSA PRIVATE KEY-----.",
    "-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----",
    pem("PUBLIC KEY"),
    pem("CERTIFICATE"),
    *("git@github.com:shop/site.git", "logo@2x.png", "lodash@4.17.21", "@app.route('/')", "x@np.linalg.inv(a)"),
    *(
        "ssh deploy@build.shop.org",
        "your_email@shop.org",
        "4111 1111 1111 1112",
        "1234 5678 9012 3452",
        "DE89 3704 0044 0532 0130 01",
    ),
    *("2024-01-15 10:30:00", "01.02.2024 10:30", "05/12/2024 1230", "2010-2011 2012-2013", "1700000000000"),
    *("192.168.100.200", "version 10.0.19041.1234", "3.14159265358979", "0.4111111111111111", "+40.7127753"),
    *("500-200-1000=-700", "12+34567890123", "1 000 000 000", "+1000000000", "$1,234,567,890", "100 200 300 4000"),
    *("x = 250-100-1000", "09 10 11 12 13", "08.30-17.00 09.00", "at most +2147483647", "root@web.local:~$ ls"),
    *("ISBN 978-0-306-40615-7", "0-306-40615-2", "order 415-555-2132", "INV-415-555-2132", "order id 4111111111111111"),
    *("550e8400-e29b-41d4-a716-446655440000", "0101 1010 1111", "01 02 03 04 05", "02134-1234", "13800138000"),
    *("The phone costs 1200000 won.", "[SECRET] [EMAIL] [PHONE] [CARD] [IBAN]", "https://a:[SECRET]@shop.org"),
]


@pytest.mark.parametrize(("value", "marker"), VALUES, ids=lambda value: value[:14])
def test_a_value_is_found_and_replaced_whole(value, marker):
    name = "secret" if marker == "[SECRET]" else "personal-data"
    for frame in ("{}", "It is {}. Thanks!", "请用{}谢谢", "Here:\n{}\n(see above)", "'{}', too"):
        assert name in reported(chat("Which?", frame.format(value)))
        assert redact(frame.format(value)) == frame.format(marker)


@pytest.mark.parametrize(("frame", "value", "marker"), IN_CONTEXT)
def test_a_value_is_found_by_what_stands_around_it(frame, value, marker):
    assert reported(chat("Which?", frame.format(value))) == {"secret" if marker == "[SECRET]" else "personal-data"}
    assert redact(frame.format(value)) == frame.format(marker)


@pytest.mark.parametrize("text", HARMLESS, ids=lambda text: text[:24])
def test_placeholders_sums_dates_and_ids_are_left_alone(text):
    assert not reported(chat("Which?", text))
    assert redact(text) == text


@pytest.mark.parametrize("spell", [str, json.dumps])
def test_a_pasted_secret_is_redacted_whole_whatever_wraps_it(spell):
    for text, parts in pasted(seeds=range(3)):
        assert "secret" in reported(chat("Which?", spell(text))), text
        left = redact(spell(text))
        assert not any(part[n : n + 5] in left for part in parts for n in range(len(part) - 4)), (text, left)


@pytest.mark.parametrize("text", NO_SECRETS, ids=lambda text: text[:24])
def test_code_links_and_public_values_are_no_secrets(text):
    assert rules()["secret"].redact(text) == text


def test_a_password_that_the_row_asks_to_make_up_is_no_secret():
    answer = "Your new password is 4&7j#9@1Qx6w"
    assert not reported(chat("Generate a random password.", answer))
    assert reported(chat("I am locked out.", answer)) == {"secret"}


def test_json_in_a_string_stays_valid_whatever_its_escapes():
    spellings = [
        json.dumps,
        lambda value: json.dumps(value, ensure_ascii=False),
        lambda value: json.dumps(value).replace("/", "\\/").replace("+", "\\u002B").replace("@", "\\u0040"),
        lambda value: json.dumps({"body": json.dumps(value)}),
    ]
    for frame, value, marker in [*IN_CONTEXT, *(("{}", *each) for each in VALUES)]:
        for spell in spellings:
            before, after = (spell({"note": f'"é"\n{frame.format(each)}\t\\'}) for each in (value, marker))
            assert reported(calling(before)), before
            assert redact(before) == after


@pytest.mark.parametrize(
    ("arguments", "fixed"),
    [
        ({"card": 4111111111111111}, {"card": "[CARD]"}),
        ({"cards": [7, 4111111111111111]}, {"cards": [7, "[CARD]"]}),
        ({"customerPhone": "4155552132"}, {"customerPhone": "[PHONE]"}),
        ({"api_key": noise(32, HEX)}, {"api_key": "[SECRET]"}),
        ({"ada@tides.org": 1, "bob@tides.org": 2}, {"[EMAIL]": 1, "[EMAIL] 2": 2}),
    ],
)
@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_numbers_and_keys_in_arguments_are_fixed(arguments, fixed, spell):
    freeze(write_jsonl(Path("train.jsonl"), [calling(spell(arguments))]), "copy", fix=["secret", "personal-data"])
    assert read_jsonl(Path("copy/train.jsonl")) == [calling(spell(fixed))]


def test_a_private_key_in_source_code_keeps_its_quotes():
    code = "key = (\n" + "".join(f'    "{line}\\n"\n' for line in pem().splitlines()) + ")"
    assert redact(code) == "key = (\n" + '    "[SECRET]\\n"\n' * 6 + ")"


def test_every_place_in_a_row_is_searched_and_no_finding_quotes_it():
    key = SECRETS[0]
    rows = [
        chat(key, "No."),
        {"messages": [user("Hi"), assistant("Hello", reasoning_content=key)]},
        chat("Hi", "Hey") | {"meta": {"notes": [key]}},
        chat("Hi", "Ho") | {"tools": [{"type": "function", "function": {"name": "a", "description": key}}]},
    ]
    report = check(write_jsonl(Path("train.jsonl"), rows))
    assert [line for rule, line in found(report, "warning") if rule == "secret"] == [1, 2, 3, 4]
    assert key[3:12] not in str(report)


def mixtures(count):
    """Seeded texts of values, pieces of values and separators."""
    rng = random.Random(0)
    parts = [value for value, _ in VALUES] + [frame.format(value) for frame, value, _ in IN_CONTEXT] + HARMLESS
    separators = ["", " ", " ", "\n", ",", "-", "/", "是", "\\n", '"', ": ", "(", ")", "tel "]
    for _ in range(count):
        chosen = [part[: rng.choice([None, None, rng.randrange(len(part))])] for part in rng.sample(parts, 3)]
        yield "".join(rng.choice(separators) + part for part in chosen[: rng.randint(1, 3)])


def test_whatever_a_search_finds_its_screen_matches():
    finders = provider_keys.FINDERS | private_keys.FINDERS | named_secrets.KEY_FINDERS | named_secrets.PASSWORD_FINDERS
    for find, screen in (finders | personal.FINDERS).items():
        pattern, hits = re2.compile(screen), [text for text in mixtures(2000) if any(find(text))]
        assert hits
        assert [text for text in hits if not pattern.search(text)] == []


def test_fixing_twice_changes_nothing():
    for text in mixtures(2000):
        for name in ("secret", "personal-data"):
            once = rules()[name].redact(text)
            assert rules()[name].redact(once) == once
            assert (name in reported({"text": text})) == (once != text), text


def test_a_secret_is_found_under_any_key():
    rows = [calling({"role": SECRETS[0]}), calling({"API key": noise(32, HEX)})]
    rows.append(json.dumps({"text": SECRETS[0]}).encode()[:-1] + b', "text": "Hello"}')
    report = check(write_jsonl(Path("train.jsonl"), rows), allow="duplicate-key")
    assert [line for rule, line in found(report) if rule == "secret"] == [1, 2, 3]


@pytest.mark.parametrize("wrap", [lambda key: {"api_keys": [key]}, lambda key: {"password": {"value": key}}])
def test_a_name_reaches_the_values_in_its_list_or_object(wrap):
    data = write_jsonl(Path("train.jsonl"), [calling(wrap(noise(24))), calling({"order_ids": [noise(24)]})])
    assert [line for rule, line in found(check(data)) if rule == "secret"] == [1]
    freeze(data, "copy", fix="secret")
    assert read_jsonl(Path("copy/train.jsonl")) == [calling(wrap("[SECRET]")), calling({"order_ids": [noise(24)]})]


def test_a_secret_on_its_way_to_rejected_jsonl_is_reported():
    write_jsonl(Path("train.jsonl"), [chat("Hi", "Hello"), SECRETS[0].encode()])
    report = check("train.jsonl", drop="invalid-json")
    assert ("secret", 2) in found(report) and "--fix secret" in report.notes[-1]
    report = check("train.jsonl", drop="invalid-json", fix="secret")
    assert "secret" not in report.counts and not report.notes


def test_a_fixed_value_is_not_in_a_reason_a_note_or_the_manifest():
    lines = ["ticket,role,content", "1,user,Hi", "1,assistant,Hello", "1,bob@shop.org,Note", "2,ada@shop.org,Hi"]
    Path("desk.csv").write_text("\n".join(lines))
    settings = {"type": "transcript", "map": ["skip=bob*"], "system": "Escalate to eve@shop.org."}
    report = freeze("desk.csv", "copy", drop="unknown-role", fix="personal-data", **settings).report
    assert report.ok and "@shop" not in str(report)
    assert [path.name for path in Path("copy").iterdir() if b"@shop" in path.read_bytes()] == []
    assert check("copy", fix="personal-data", system=settings["system"]).ok


def test_new_rows_fill_a_split_although_the_earlier_copy_has_markers_for_groups():
    rows = [chat(f"Order {n}?", "Sent.") | {"by": f"buyer{n}@shop.org"} for n in range(20)]
    settings = {"group_by": "by", "fix": "personal-data"}
    freeze(write_jsonl(Path("t.jsonl"), rows[:10]), "old", valid_size=2, **settings)
    report = check(write_jsonl(Path("t.jsonl"), rows), splits_from="old", valid_size=6, **settings)
    assert report.splits["valid"].rows == 6


def test_an_excerpt_shows_no_secret():
    cli("check", write_jsonl(Path("t.jsonl"), [chat("Key?", SECRETS[0])]), "--report", "r.md", "--excerpts")
    assert "assistant: [SECRET]" in Path("r.md").read_text()


def test_fixing_a_copy_whose_secret_was_only_dropped_gives_a_copy_without_it():
    path = write_jsonl(Path("t.jsonl"), [chat("Hi", "Hello"), chat("Key?", SECRETS[0])])
    dropped = freeze(path, drop="secret").copy.path
    fixed = freeze(dropped, fix="secret").copy.path
    assert SECRETS[0] in (dropped / "rejected.jsonl").read_text()
    assert not any(SECRETS[0] in file.read_text() for file in fixed.iterdir())
