"""Finds the secrets that give themselves away: keys with a provider's prefix, webhooks and passwords in URLs."""

import re
from collections.abc import Iterator

from mlx_dataprep.privacy.generated import PLACEHOLDER_PASSWORD, is_random, is_token, with_later_parts
from mlx_dataprep.privacy.scanner import Finders, Hit

_ALNUM, _URL_SAFE, _BASE64, _HEX = "[A-Za-z0-9]", "[A-Za-z0-9_-]", "[A-Za-z0-9+/=]", "[0-9a-f]"

# What it is, its prefix, the characters that follow, and the fewest of them.
_TOKENS = [
    ("an Anthropic key", "sk-ant-", _URL_SAFE, 20),
    ("an API key", "sk-", _URL_SAFE, 20),  # OpenAI, DeepSeek, OpenRouter and others
    ("a Hugging Face token", "(?:hf|api_org)_", _ALNUM, 30),
    ("a GitHub token", "gh[pousr]_", _ALNUM, 30),
    ("a GitHub token", "github_pat_", "[A-Za-z0-9_]", 30),
    ("a GitLab token", "gl(?:pat|ptt|rt|dt)-", _URL_SAFE, 20),
    ("an AWS access key", "A[KS]IA", "[A-Z0-9]", 16),
    ("an Amazon Bedrock key", "(?:ABSK|bedrock-api-key-)", _BASE64, 60),
    ("a Google API key", "AIza", _URL_SAFE, 30),
    ("a Google OAuth secret", r"(?:GOCSPX-|ya29\.)", _URL_SAFE, 24),
    ("a Slack token", r"(?:xox[abceprs]|xapp)-", _URL_SAFE, 16),
    ("a Stripe key", "(?:[sr]k_(?:live|test|prod)|whsec)_", _ALNUM, 16),
    ("a Groq key", "gsk_", _ALNUM, 40),
    ("an xAI key", "xai-", _ALNUM, 40),
    ("a Perplexity key", "pplx-", _ALNUM, 40),
    ("a Replicate token", "r8_", _ALNUM, 30),
    ("an NVIDIA key", "nvapi-", _URL_SAFE, 40),
    ("a LangSmith key", "lsv2_(?:pt|sk)_", "[0-9a-f_]", 32),
    ("a Pinecone key", "pcsk_", _URL_SAFE, 40),
    ("a Tavily key", "tvly-", _URL_SAFE, 28),
    ("a Weights & Biases key", "wandb_v1_", _URL_SAFE, 40),
    ("an npm token", "npm_", _ALNUM, 36),
    ("a PyPI token", "pypi-Ag", _URL_SAFE, 40),
    ("a Docker token", "dckr_(?:pat|oat)_", _URL_SAFE, 24),
    ("a SendGrid key", rf"SG\.{_URL_SAFE}{{16,32}}\.", _URL_SAFE, 30),
    ("a Twilio key", "SK", _HEX, 32),
    ("a Shopify token", "shp(?:at|ca|pa|ss)_", _ALNUM, 32),
    ("a Square token", "sq0(?:atp|csp)-", _URL_SAFE, 22),
    ("a DigitalOcean token", "do[opr]_v1_", _HEX, 64),
    ("a Databricks token", "dapi", _HEX, 32),
    ("a Supabase key", "(?:sbp|sb_secret)_", _URL_SAFE, 30),
    ("an Atlassian token", "ATATT3", "[A-Za-z0-9_=-]", 60),
    ("a Notion token", "ntn_", _ALNUM, 40),
    ("a Linear key", "lin_api_", _ALNUM, 40),
    ("a Postman key", "PMAK-", "[0-9a-f-]", 59),
    ("a Vault token", r"hv[sb]\.", _URL_SAFE, 24),
    ("an Alibaba Cloud access key", "LTAI", _ALNUM, 16),
    ("an age key", "AGE-SECRET-KEY-1", "[A-Z0-9]", 58),
    ("a Telegram bot token", "(?:bot)?[0-9]{8,10}:AA", _URL_SAFE, 32),
    ("a JSON Web Token", rf"eyJ{_URL_SAFE}{{8,}}\.eyJ{_URL_SAFE}{{4,}}\.", _URL_SAFE, 10),
]
# A JWT's parts have no limit, so its search must not start again within one.
_TOKEN = re.compile(
    "(?<![A-Za-z0-9])(?!(?<=[_-])eyJ)(?:"
    + "|".join(f"{prefix}({body}{{{fewest},}})" for _, prefix, body, fewest in _TOKENS)
    + ")"
)
# A URL-encoded separator such as %3D or %20 ends in a letter or digit, which would hide the start of a token.
_ENCODED_SEPARATOR = re.compile("%(?:0[9AaDd]|2[027]|3[AaDd])")
# Providers lengthen their keys and add parts, so whatever is attached to one belongs to it.
_ATTACHED = re.compile(
    r"(?:[A-Za-z0-9]++|[_+-]++(?=[A-Za-z0-9])|[./](?=[A-Za-z0-9_-]{0,8}[0-9A-Z])(?=[A-Za-z0-9_-]{8}))*+"
)
_WEBHOOK = (
    r"(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks)/([A-Za-z0-9/_-]{30,})"
)
_URL_PASSWORD = re.compile(r"""://([^\s:/?#"'<>\\\[\]]{0,128}):([^\s/"<>\\]{1,256})@(?=[\w\[])""")
# A database's URL has no path with an @ in it, so there a password may hold a slash.
_DATABASE_PASSWORD = re.compile(
    r"""(?:mongodb|srv|postgres|sql|redis|amqp)s?://([^\s:/@]{0,128}):([^\s"<>\\]{1,256})@(?=[\w\[])"""
)
_URL_TOKEN = "://([A-Za-z0-9_-]{20,})@"


def _tokens(text: str) -> Iterator[Hit]:
    end = 0
    for match in _TOKEN.finditer(_ENCODED_SEPARATOR.sub("   ", text)):
        assert match.lastindex
        if match.start() >= end and is_token(match[match.lastindex]):
            attached = _ATTACHED.match(text, match.end())
            assert attached
            for start, end in with_later_parts(text, match.start(), attached.end()):
                yield Hit(start, end, _TOKENS[match.lastindex - 1][0])


def _webhooks(text: str) -> Iterator[Hit]:
    for match in re.finditer(_WEBHOOK, text):
        if is_random(match[1]):
            yield Hit(*match.span(1), "a webhook's secret")


def _url_passwords(text: str) -> Iterator[Hit]:
    for match in (*_URL_PASSWORD.finditer(text), *_DATABASE_PASSWORD.finditer(text)):
        # In host:8080?to=a@b.org, what follows the colon is a port.
        if not PLACEHOLDER_PASSWORD.fullmatch(match[2]) and not re.match(r"\d+[?#,;/]", match[2]):
            yield Hit(*match.span(2), "a password in a URL")
    for match in re.finditer(_URL_TOKEN, text):
        if is_random(match[1]):
            yield Hit(*match.span(1), "a token in a URL")


_TOKEN_STARTS = "|".join(
    f"{prefix}{body}{{{min(fewest, 16)}}}" for _, prefix, body, fewest in _TOKENS if "{8,10}" not in prefix
)
FINDERS: Finders = {
    _tokens: f"{_TOKEN_STARTS}|:AA{_URL_SAFE}{{16}}",
    _webhooks: _WEBHOOK,
    _url_passwords: rf"://[^\s:/]*:[^\s]+@|{_URL_TOKEN}",
}
