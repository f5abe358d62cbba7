"""Tells which of a folder's files are worth training on, by their names and their first bytes."""

import codecs
import json
import re
from pathlib import Path

from gptserve_model.errors import TextError
from gptserve_model.storage.files import BINARY_SIGNATURES
from gptserve_model.training.data.compression import open_unpacked, unpacked_name

JSON_LINES = (".jsonl", ".ndjson")
PROSE_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *JSON_LINES)
LOG_SUFFIX = ".log.jsonl"  # Our own logs end in this.

# Each of these reasons follows "Left out as".
BINARY = "binary"
DATA = "data"
GENERATED = "generated"
SECRET = "possible secrets"
NOT_UTF8 = "not UTF-8 (see --encoding)"
NO_TEXT_FIELD = "records with no text (see --text-field)"
UNREADABLE = "unreadable"

# Code is not listed, since there is no end to its languages: it is any text that nothing here rules out.
NAMES = {
    SECRET: r"""
        .*\.(env|pem|key|ppk|p8|gpg|pgp|ovpn|tfvars|tfstate(\.backup)?) | id_(rsa|dsa|ecdsa|ed25519).*
        | (secrets?|credentials?|passwords?|api[_-]?keys?)(\.txt)?
        | .*(secrets?|credentials?|passwords?|api[_-]?keys?)\.(json|ya?ml|toml|ini|cfg|conf|properties)
        | .*kubeconfig | htpasswd | wp-config\.php | local_settings\.py""",
    GENERATED: r"""
        .*[.-]lock(\.(json|ya?ml))? | .*\.lockfile | go\.sum | npm-shrinkwrap\.json | package\.resolved
        | .*[.-](min|bundle)\.([cm]?js|css) | .*\.map | .*_pb2(_grpc)?\.pyi? | .*\.pb\.(go|cc|h)
        | .*\.(bak|orig|rej|previous(-\d+)?) | .*~""",
    DATA: r".*\.(json|geojson|ipynb|csv|tsv|log|out|err|pid|svg|eps|ps|rtf|crt|cer|pub|sha256|md5)",
}
# These are a private key with its body, and the keys of AWS, GitHub, Hugging Face, Slack, Stripe, OpenAI
# and Anthropic. Each pattern begins with fixed text, which lets a search skip ahead fast.
SECRET_CONTENTS = (
    rb"PRIVATE KEY(?: BLOCK)?-----[^-]{0,40}?[A-Za-z0-9+/]{40}",
    rb"AKIA(?![A-Z0-9]*EXAMPLE)[A-Z2-7]{16}\b",
    rb"ghp_[A-Za-z0-9]{36}",
    rb"github_pat_\w{60}",
    rb"hf_[A-Za-z]{34}\b",
    rb"xox[bp]-\d+-[\w-]{20}",
    rb"sk_live_\w{24}",
    rb"sk-(?:(?:proj|ant)-[\w-]{60}|[A-Za-z0-9]{48})",
)
MINIFIABLE_SUFFIXES = (".js", ".mjs", ".cjs", ".css")
MINIFIED_LINE_BYTES = 300  # Set by hand: no person writes lines of code that are this long on average.
INSPECTED_BYTES = 1 << 20  # Set by hand, to be all of nearly any file of code.


def is_prose(path: Path) -> bool:
    """Whether the name is that of plain text, Markdown or JSON Lines, compressed or not."""
    return unpacked_name(path).suffix.lower() in PROSE_SUFFIXES


def fault_in_name(path: Path) -> str | None:
    """The reason that its name gives to leave a file out."""
    name = unpacked_name(path).name
    for reason, pattern in NAMES.items():
        if re.fullmatch(pattern, name, re.IGNORECASE | re.VERBOSE):
            return reason
    return None


def fault_in_content(path: Path, text_field: str) -> str | None:
    """The reason that its content gives to leave a file out."""
    try:
        with open_unpacked(path, path) as file:
            start = file.read(INSPECTED_BYTES)
    except PermissionError:
        return UNREADABLE
    except TextError:  # A compressed text that is damaged is for the reader to name.
        return None if is_prose(path) else UNREADABLE
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return NOT_UTF8
    if b"\0" in start or any(re.match(signature, start) for signature in BINARY_SIGNATURES):
        return BINARY
    # A large file is a corpus, which should not be lost for a key that someone once pasted on the web.
    if len(start) < INSPECTED_BYTES and any(re.search(secret, start) for secret in SECRET_CONTENTS):
        return SECRET
    suffix = unpacked_name(path).suffix.lower()
    if suffix in MINIFIABLE_SUFFIXES and len(start) > MINIFIED_LINE_BYTES * (start.count(b"\n") + 1):
        return GENERATED
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start, final=len(start) < INSPECTED_BYTES)
    except UnicodeDecodeError:
        return NOT_UTF8
    return NO_TEXT_FIELD if suffix in JSON_LINES and _lacks_field(text, text_field) else None


def _lacks_field(json_lines: str, text_field: str) -> bool:
    """Whether the first record is of another kind. A damaged one is for the reader to name."""
    try:
        record = json.loads(json_lines.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return not (isinstance(record, dict) and text_field in record)
