"""The values of `format` that are enforced, as patterns. JSON Schema takes any other as an annotation."""

_HEX = "[0-9a-fA-F]"

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"  # from 04 to 96
_LEAP_YEAR = rf"(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(\.\d+)?([zZ]|[+-]{_HOUR_AND_MINUTE})"  # few parsers take a leap second

_DAYS = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAIL_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"


def _ipv6() -> str:
    """An address has eight groups, or at most seven around a `::`. An IPv4 address may replace the last two."""
    group = f"{_HEX}{{1,4}}"
    options = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        endings = [""]
        if room >= 1:
            endings.append(f"({group}:){{0,{room - 1}}}{group}")
        if room >= 2:
            endings.append(f"({group}:){{0,{room - 2}}}{_IPV4}")
        options.append(f"{':'.join([group] * before)}::({'|'.join(endings)})")
    return f"({'|'.join(options)})"


def _uri() -> str:
    def character(more: str = "") -> str:
        return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    authority = rf"({character(':')}*@)?(\[{_ipv6()}\]|{character()}*)(:\d*)?"
    path = f"{character(':@/')}*"
    rest = f"{character(':@/?')}*"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//{authority}(/{path})?|/?({character(':@')}{path})?)(\?{rest})?(#{rest})?"


FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d+W)",
        "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_MAIL_LABEL}(\.{_MAIL_LABEL})*|\[{_IPV4}\])",
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri(),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}
