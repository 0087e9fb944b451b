"""Takes the credentials out of the URLs in a text."""

import re

HIDDEN = "***"
_USER = re.compile(r"(?<=://)[^\s/?#\"'<>]+(?=@)")
_PASSWORD_WITH_SLASH = re.compile(r"(?<=://)[^\s/:@\"'<>]+:(?![0-9]+/)[^\s@\"'<>]{1,200}(?=@)")
_QUERY = re.compile(
    r"([?&;][\w.-]{0,40}?(?:sig|token|key|secret|pass|pwd|auth|credential)[\w.-]{0,40}=)"
    r"[^\s&#\"'<>]+",
    re.IGNORECASE,
)


def without_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _QUERY.sub(rf"\1{HIDDEN}", _PASSWORD_WITH_SLASH.sub(HIDDEN, _USER.sub(HIDDEN, text)))
