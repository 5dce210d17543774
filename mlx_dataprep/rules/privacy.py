"""The rules about secrets and personal data. The package `privacy` does the searching."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.privacy import named_secrets, personal, private_keys, provider_keys
from mlx_dataprep.privacy.scanner import Scanner
from mlx_dataprep.records import Json
from mlx_dataprep.rules.inputs import Row, texts_of
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_KEY_FINDERS = provider_keys.FINDERS | private_keys.FINDERS | named_secrets.KEY_FINDERS
_KEYS, _SECRETS = Scanner(_KEY_FINDERS), Scanner(_KEY_FINDERS | named_secrets.PASSWORD_FINDERS)
_PERSONAL_DATA = Scanner(personal.FINDERS)
_ABOUT_PASSWORDS = re.compile(
    r"(?i)(?:generate|suggest|random|validate|valid|example of an?)[ _](?:[a-z]+[ _]){0,3}password"
    r"|password[ _](?:generat|strength|validat|check)"
)


def _secrets_in(row: Row) -> Scanner:
    """In a row about making up or checking passwords, a short one is an example."""
    texts = (text for text in texts_of(row.example.record) if "assword" in text)
    return _KEYS if any(map(_ABOUT_PASSWORDS.search, texts)) else _SECRETS


def _faults(name: str, scanner: Scanner, row: Row) -> Iterator[Fault]:
    if kinds := list(dict.fromkeys(scanner.kinds(row.example.record))):
        listed = f"{', '.join(kinds[:-1])} and {kinds[-1]}" if kinds[1:] else kinds[0]
        yield Fault(name, f"The row holds what looks like {listed}.")


def _without_secrets(row: Row) -> Iterator[Json]:
    yield _secrets_in(row).redact_value(row.example.record)


def _without_personal_data(row: Row) -> Iterator[Json]:
    yield _PERSONAL_DATA.redact_value(row.example.record)


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="A model can repeat what it was trained on, so whoever uses it may get the secret.",
    hint="Revoke it, and use --fix secret to put a marker in its place, or --drop secret.",
    example=chat("How do I connect?", "Use postgres://shop:tr0ub4dor@db.internal/orders."),
    screen=_SECRETS.screen,
    fix=_without_secrets,
    fix_is_safe=True,
    redact=_SECRETS.redact,
)
def secret(row: Row) -> Iterator[Fault]:
    """An API key or token, a private key, or a password, anywhere in a row."""
    return _faults("secret", _secrets_in(row), row)


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="A model can repeat what it was trained on, so whoever uses it may get the data.",
    hint="Unless it is public, use --fix personal-data to put a marker in its place, or --drop personal-data.",
    example=chat("Where do I send it?", "To ada@tide-tables.org."),
    screen=_PERSONAL_DATA.screen,
    fix=_without_personal_data,
    fix_only_if_named=True,
    redact=_PERSONAL_DATA.redact,
)
def personal_data(row: Row) -> Iterator[Fault]:
    """An email address, phone number, card number or IBAN, anywhere in a row. Names and addresses are not found."""
    return _faults("personal-data", _PERSONAL_DATA, row)
