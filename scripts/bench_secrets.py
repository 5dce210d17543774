"""Counts the made-up secrets of tests/pasted_secrets.py that are found, and the false alarms among their look-alikes.

    python scripts/bench_secrets.py [--seeds 20]

It compares with detect-secrets if that is installed. Its online verification stays off.
"""

import argparse
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from pasted_secrets import NO_SECRETS, pasted

from mlx_dataprep.rules.registry import rules


def detect_secrets(text: str) -> str:
    """The text without the values that detect-secrets reports, with all of its detectors."""
    from detect_secrets.core.scan import scan_file
    from detect_secrets.settings import default_settings

    with tempfile.NamedTemporaryFile("w", suffix=".txt", encoding="utf-8") as file, default_settings() as settings:
        settings.disable_filters("detect_secrets.filters.common.is_ignored_due_to_verification_policies")
        file.write(text)
        file.flush()
        for secret in scan_file(file.name):
            text = text.replace(secret.secret_value, "[SECRET]")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    cases = list(pasted(range(100, 100 + parser.parse_args().seeds)))  # other values than the tests use
    scanners = {"mlx-dataprep": rules()["secret"].redact}
    if find_spec("detect_secrets"):
        scanners["detect-secrets"] = detect_secrets
    for name, redact in scanners.items():
        results = [(text, redact(text), parts) for text, parts in cases]
        found = sum(text != left for text, left, _ in results)
        whole = sum(
            not any(part[n : n + 6] in left for part in parts for n in range(len(part) - 5))
            for _, left, parts in results
        )
        alarms = sum(redact(text) != text for text in NO_SECRETS)
        print(f"{name}: of {len(cases):,} secrets, {found:,} found and {whole:,} gone whole;", end=" ")
        print(f"{alarms} false alarms in {len(NO_SECRETS)} look-alikes")


if __name__ == "__main__":
    main()
