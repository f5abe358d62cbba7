"""Stricter definitions of the string formats for which llguidance allows impossible values.

Each keeps to what its RFC, Python's datetime and pydantic all accept. llguidance's own ipv4, ipv6
and uuid are exact.
"""

import string
from collections.abc import Collection
from typing import Any


def _word_except(words: Collection[str], first: str, rest: str) -> str:
    """A regex for one of the characters `first` and then some of `rest`, unless they spell one of `words`."""
    starts = sorted({word[0] for word in words if word})
    # That keeps a label within 63 characters.
    options = [f"[{''.join(c for c in first if c not in starts)}][{rest}]{{0,50}}"]
    for start in starts:
        endings = [word[1:] for word in words if word.startswith(start)]
        options.append(start + _word_except(endings, rest, rest) + ("" if "" in endings else "?"))
    return f"(?:{'|'.join(options)})"


def _label(first: str, more: str) -> str:
    """A label of a domain name, in which `more` counts the characters between the fourth and the last.

    Hyphens in both the third and the fourth place would announce Punycode.
    """
    end, inner = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
    tail = f"{inner}{more}{end}"
    return f"{first}(?:{end}|{inner}(?:{end}(?:{end}|{inner}{tail})?|-{end}(?:{tail})?))?"


YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # These are the multiples of four from 04 to 96.
DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{YEAR}-{DAY}|(?:[0-9]{{2}}{FOURTH}|{FOURTH}00)-02-29)"
CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{CLOCK})"  # Python's datetime has no leap second.

# The digits are limited so that the sum fits in a timedelta, and its seconds in 32 bits.
YEARS, MONTHS, WEEKS, DAYS = "[0-9]{1,6}Y", "[0-9]{1,7}M", "[0-9]{1,8}W", "[0-9]{1,8}D"
HOURS, MINUTES, SECONDS = "[0-9]{1,5}H", "[0-9]{1,7}M", "[0-9]{1,9}S"
LONG_UNITS = f"(?:{YEARS}(?:{MONTHS}(?:{DAYS})?)?|{MONTHS}(?:{DAYS})?|{DAYS})"
SHORT_UNITS = f"T(?:{HOURS}(?:{MINUTES}(?:{SECONDS})?)?|{MINUTES}(?:{SECONDS})?|{SECONDS})"
DURATION = f"P(?:{LONG_UNITS}(?:{SHORT_UNITS})?|{SHORT_UNITS}|{WEEKS})"

LABEL = _label("[a-zA-Z0-9]", "{0,58}")
MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
RESERVED_DOMAINS = ("arpa", "invalid", "local", "localhost", "onion", "test")  # They take no mail.
TOP_DOMAIN = _word_except(RESERVED_DOMAINS, string.ascii_lowercase, string.ascii_lowercase)
EMAIL = rf"{MAILBOX}(?:\.{MAILBOX})*@(?:{LABEL}\.)+{TOP_DOMAIN}"
EMAIL_LENGTHS = "[!-?A-~]{1,64}@[!-~]{1,189}"  # That is 254 in all. Sets of ASCII keep the masks quick.

OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
GROUP = "[0-9a-fA-F]{1,4}"
IPV6 = "|".join(
    [f"(?:{GROUP}:){{7}}{GROUP}", f"(?:{GROUP}:){{1,7}}:", f":(?::|(?::{GROUP}){{1,7}})"]
    + [f"(?:{GROUP}:){{{before}}}(?::{GROUP}){{1,{7 - before}}}" for before in range(1, 7)]
)
# A name whose last label began with a digit could be taken for a broken IP address.
NAME = rf"(?:{_label('[a-zA-Z0-9]', '*')}\.)*{_label('[a-zA-Z]', '*')}"
HOST = rf"(?:{NAME}|{OCTET}(?:\.{OCTET}){{3}}|\[(?:{IPV6})\])"
PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
USER = "(?:[a-zA-Z0-9._~!$&'()*+,;=:-]|%[0-9a-fA-F]{2})"
SEGMENT = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
PATH = f"(?:/{SEGMENT}*)*"
QUERY = f"(?:{SEGMENT}|[/?])*"
WEB_SCHEMES = ("ftp", "http", "https", "ws", "wss")  # These must have a host.
SCHEME = _word_except(
    (*WEB_SCHEMES, "file"), string.ascii_lowercase, string.ascii_lowercase + "0123456789+.-"
)
URI = (
    f"(?:(?:{'|'.join(WEB_SCHEMES)}|{SCHEME})://(?:{USER}+@)?{HOST}(?::{PORT})?{PATH}"
    f"|file://{HOST}?/{SEGMENT}*{PATH}"
    f"|{SCHEME}:(?:/|///)?{SEGMENT}+{PATH})"
    rf"(?:\?{QUERY})?(?:#{QUERY})?"
)


def _whole(regex: str) -> dict[str, Any]:
    return {"pattern": f"^{regex}$"}


# The schemas that together stand for a format.
FORMATS: dict[str, list[dict[str, Any]]] = {
    "date": [_whole(DATE)],
    "time": [_whole(TIME)],
    "date-time": [_whole(f"{DATE}T{TIME}")],
    "duration": [_whole(DURATION)],
    "hostname": [_whole(rf"(?:{LABEL}\.)*{LABEL}") | {"maxLength": 253}],
    "email": [_whole(EMAIL), _whole(EMAIL_LENGTHS)],
    "uri": [_whole(URI)],
}
