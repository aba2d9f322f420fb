"""Random JSON schemas, each made together with a value that satisfies it."""

import datetime
import ipaddress
import math
import re
import uuid

_CHARACTERS = [*'abeXZ019 _-/"\\\n\t\b\0\x1f\x7f<>&é', *"üßЖ中文\u2028\ufffd\uffff🙂𝄞\U0010fffd", "<b>", "<think>"]
_CLASSES = {
    "[a-f]": "acf",
    r"\d": "059",
    r"\w": "aZ_7",
    "[^a-z]": 'A"\\é🙂\n',
    ".": 'x/"ü𝄞',
    "[À-ÿ]": "Àéÿ",
    "[一-龥]": "中文",
    "[😀-🙏]": "🙂😀🙏",
    "(ab|é|/)": ["ab", "é", "/"],
}
_FORMATS = {
    "date": lambda rng: str(datetime.date.fromordinal(rng.randrange(1, 3_000_000))),
    "date-time": lambda rng: datetime.datetime.fromtimestamp(rng.random() * 4e9, datetime.UTC).isoformat(),
    "uuid": lambda rng: str(uuid.UUID(int=rng.getrandbits(128))),
    "ipv4": lambda rng: str(ipaddress.IPv4Address(rng.getrandbits(32))),
    "ipv6": lambda rng: str(ipaddress.IPv6Address(rng.getrandbits(rng.choice([20, 128])))),
    "email": lambda rng: rng.choice(["a.b+c@example.org", "o'neil/x@a-b.example"]),
    "uri": lambda rng: rng.choice(["https://example.org:8/a%20b?c=d&e#f", "urn:isbn:1"]),
}


def random_schema(rng):
    maker = _Maker(rng)
    schema, value = maker.any(depth=3)
    return schema | {"$defs": maker.definitions}, value


class _Maker:
    def __init__(self, rng):
        self.rng = rng
        self.definitions = {}

    def any(self, depth):
        scalars = [self.string, self.string, self.patterned, self.formatted, self.number, self.integer, self.listed]
        compounds = [self.object, self.object, self.array, self.record, self.combined, self.free]
        if depth and self.rng.random() < 0.25 * depth + 0.1:
            return self.rng.choice(compounds)(depth - 1)
        return self.rng.choice(scalars)()

    def some(self, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < 0.5}

    def sizes(self, of, value):
        least, most = max(0, len(value) - self.rng.randrange(2)), len(value) + self.rng.randrange(2)
        return self.some(**{f"min{of}": least, f"max{of}": most})

    def text(self):
        return "".join(self.rng.choices(_CHARACTERS, k=self.rng.randrange(5)))

    def names(self):
        plain = self.rng.random() < 0.5
        pool = ["name", "id", "zip_code", "a", "ab", "first name"]
        return list(
            dict.fromkeys(self.rng.choice(pool) if plain else self.text() for _ in range(self.rng.randrange(5)))
        )

    def float(self):
        scale = 10.0 ** self.rng.choice([-300, -7, -5, -2, 0, 0, 1, 3, 15, 16, 22, 300])
        return self.rng.choice([0.0, 1.0, 2.5, self.rng.random() * 10]) * scale * self.rng.choice([1, -1])

    def string(self):
        value = self.text()
        return {"type": "string"} | self.sizes("Length", value), value

    def patterned(self):
        pattern = value = ""
        for source in self.rng.sample(list(_CLASSES), 2):
            count = self.rng.randrange(1, 3)
            pattern += source + self.rng.choice(["+", "*?", "{1,2}", f"{{{count}}}"])
            value += "".join(self.rng.choices(_CLASSES[source], k=count))
        pattern, value = (f"^{pattern}", value) if self.rng.random() < 0.7 else (pattern, self.text() + value)
        pattern, value = (f"{pattern}$", value) if self.rng.random() < 0.7 else (pattern, value + self.text())
        limit = {} if pattern.startswith("^") else {"maxLength": 40}  # or a random answer may never come upon it
        return {"type": "string", "pattern": pattern} | limit | self.sizes("Length", value), value

    def formatted(self):
        name = self.rng.choice(list(_FORMATS))
        return {"type": "string", "format": name}, _FORMATS[name](self.rng)

    def number(self):
        low, value, high = sorted(self.float() for _ in range(3))
        low, high = self.rng.choice([low, value]), self.rng.choice([high, value])
        below, above = math.nextafter(low, -math.inf), math.nextafter(high, math.inf)
        bounds = self.some(minimum=low, maximum=high, exclusiveMinimum=below, exclusiveMaximum=above)
        return {"type": "number"} | bounds, value

    def integer(self):
        step = self.rng.choice([1, 3, 10])
        low, value, high = sorted(step * self.rng.randrange(-(10**size), 10**size) for size in (1, 2, 9))
        bounds = self.some(minimum=low, exclusiveMaximum=high + 0.5, multipleOf=step)
        return {"type": "integer"} | bounds, value

    def value(self, depth):
        kinds = [self.text, self.text, self.float, lambda: self.rng.choice([None, True, False, 0, -7, 10**20])]
        if depth:
            kinds += [lambda: [self.value(depth - 1) for _ in range(self.rng.randrange(3))]]
            kinds += [lambda: {name: self.value(depth - 1) for name in self.names()}]
        return self.rng.choice(kinds)()

    def listed(self):
        values = [self.value(depth=1) for _ in range(3)]
        return self.rng.choice([{"const": values[0]}, {"enum": values}]), values[0]

    def free(self, depth):
        return {}, self.value(depth + 1)

    def array(self, depth):
        prefix = [self.any(depth) for _ in range(self.rng.randrange(3))]
        items, item = self.any(depth)
        value = [value for _, value in prefix] + [item] * self.rng.randrange(3)
        schema = {"type": "array", "items": items} | ({"prefixItems": [each for each, _ in prefix]} if prefix else {})
        return schema | self.sizes("Items", value), value

    def object(self, depth):
        members = {name: self.any(depth) for name in self.names()}
        value = {name: value for name, (_, value) in members.items() if self.rng.random() < 0.8}
        schema = {
            "type": "object",
            "properties": {name: schema for name, (schema, _) in members.items()},
            "required": [name for name in value if self.rng.random() < 0.6],
        }
        if self.rng.random() < 0.5:
            return schema | {"additionalProperties": False} | self.sizes("Properties", value), value
        schema["additionalProperties"], other = self.any(0)
        return schema | self.some(maxProperties=len(value) + 1), value | {"other é": other}

    def record(self, depth):
        names, (members, member) = [*self.names(), "ü"], self.any(depth)
        pattern = f"^({'|'.join(map(_escaped, names))})$"
        schema = self.rng.choice(
            [
                {"propertyNames": {"enum": names}, "additionalProperties": members},
                {"propertyNames": {"pattern": pattern}, "additionalProperties": members},
                {"propertyNames": {"type": "string", "maxLength": 30}, "additionalProperties": members},
                {"patternProperties": {pattern: members, "ü": True}, "additionalProperties": False},
            ]
        )
        return {"type": "object"} | schema, dict.fromkeys(self.rng.sample(names, len(names)), member)

    def combined(self, depth):
        (schema, value), (other, _) = self.any(depth), self.any(depth)
        self.definitions[name := str(len(self.definitions))] = schema
        reference = {"$ref": f"#/$defs/{name}"}
        tagged = [
            {"type": "object", "properties": {"tag": {"const": tag}, "of": of}, "required": ["tag"]}
            for tag, of in (("é", reference), ("e", other))
        ]
        return self.rng.choice(
            [
                (reference, value),
                ({"anyOf": [other, reference]}, value),
                ({"allOf": [reference, {"anyOf": [{"const": value}, {"type": "null"}]}]}, value),
                ({"oneOf": tagged}, {"tag": "é", "of": value}),
            ]
        )


def _escaped(text):
    return re.sub(r"[\x00-\x2f\\]", lambda found: rf"\x{ord(found[0]):02x}", text)
