"""A suite: which images, operators, noise levels and methods to compare. It is read from TOML."""

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pnp_sv.evaluation.catalogue import KINDS
from pnp_sv.evaluation.problems import PROBLEMS
from pnp_sv.solvers.registry import solver_class

_BUILT_IN = Path(__file__).with_name("suites")
ASSUMED = ("true", "centre", "single", "learned", "file")
MAX_CASES, MAX_SIZE, MAX_PAIRS = 100_000, 8192, 4096
# Settings whose values are paths, relative to the suite's file.
_PATHS = ("file", "psfs", "weights")


@dataclass(frozen=True)
class Entry:
    """An operator or a method: its label, its kind, and the rest of its table."""

    name: str
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Suite:
    """The keys of a suite file. ``docs/harness.md`` describes each."""

    name: str
    true: list[Entry]
    assumed: list[Entry] = field(default_factory=lambda: [Entry("true", "true")])
    methods: list[Entry] = field(default_factory=lambda: [Entry("dpir", "dpir")])
    noise: list[float] = field(default_factory=lambda: [0.01])
    images: list[Path] = field(default_factory=list)
    training_images: list[Path] = field(default_factory=list)
    size: int = 256
    pairs: int = 32
    colour: bool = False
    seed: int = 0
    notes: str = ""
    #: Use only this many test images.
    limit: int = MAX_CASES

    def quick(self) -> Self:
        """A version that runs in seconds and shows only that everything works."""

        def small(entries: list[Entry], **caps: float) -> list[Entry]:
            return [
                replace(
                    e,
                    settings={
                        k: min(v, caps[k]) if k in caps else v for k, v in e.settings.items()
                    },
                )
                for e in entries
            ]

        true = [
            Entry(e.name, "seidel", {"scale": 0.05, "psf_size": 9}) if e.kind in PROBLEMS else e
            for e in small(self.true[:3], psf_size=9, scale=0.05, rms=0.1, length=5, rank=8)
        ]
        assumed = small(self.assumed, seconds=0.5, rank=2, max_parameters=3000)
        return replace(
            self, true=true, assumed=assumed, noise=self.noise[:1], size=40, pairs=6, limit=1
        )


def built_in_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}


def parse_suite(text: str, path: Path) -> Suite:
    """Check everything that can be checked before any work. ``path`` is where ``text`` is from."""
    try:
        return _parse(tomllib.loads(text), path)
    except (ValueError, RecursionError) as error:
        hint = "; write Windows paths in single quotes" * (
            "scape" in str(error) or "hex value" in str(error)
        )
        raise ValueError(f"cannot read {path}: {error}{hint}") from error


def _parse(table: dict[str, Any], path: Path) -> Suite:
    if unknown := sorted(table.keys() - Suite.__dataclass_fields__.keys()):
        raise ValueError(
            f"unknown key {unknown[0]!r}; the keys are {', '.join(Suite.__dataclass_fields__)}"
        )
    if "true" not in table:
        raise ValueError("it has no [[true]] operator")
    for key, kind in {"name": str, "notes": str, "colour": bool}.items():
        _expect(key, table.get(key, kind()), kind)
    for key, (least, most) in {
        "size": (16, MAX_SIZE),
        "pairs": (1, MAX_PAIRS),
        "seed": (0, 2**32),
        "limit": (1, MAX_CASES),
    }.items():
        if not least <= _expect(key, table.get(key, least), int) <= most:
            raise ValueError(f"got {key} = {table[key]}; give {least} to {most}")

    def listed(key: str) -> list[Any]:
        values = table[key] if isinstance(table[key], list) else [table[key]]
        if not values:
            raise ValueError(f"{key} is empty")
        return values

    for key in table.keys() & {"images", "training_images"}:
        table[key] = [_path(_expect(key, value, str), path) for value in listed(key)]
    for key in table.keys() & {"true", "assumed", "methods"}:
        table[key] = [_entry(key, value, path) for value in listed(key)]
        if len({entry.name for entry in table[key]}) < len(table[key]):
            raise ValueError(f"two of [[{key}]] have the same name; give each its own")
    if "noise" in table:
        table["noise"] = list(
            dict.fromkeys(float(_expect("noise", v, int | float)) for v in listed("noise"))
        )
        if not all(0 <= level < 1 for level in table["noise"]):
            raise ValueError(
                f"got noise = {table['noise']}; give values below 1, with a decimal point"
            )
    suite = Suite(**{"name": path.stem, **table})
    if len(suite.true) * len(suite.assumed) * len(suite.methods) * len(suite.noise) > MAX_CASES:
        raise ValueError(f"it has more than {MAX_CASES} cases for each image")
    return suite


def _entry(key: str, value: Any, path: Path) -> Entry:
    field_name = "solver" if key == "methods" else "kind"
    settings = {field_name: value} if isinstance(value, str) else dict(_expect(key, value, dict))
    kind = _expect(
        f"the {field_name} of [[{key}]]",
        settings.pop(field_name, "file" if "file" in settings else None),
        str,
    )
    known = [*KINDS, *PROBLEMS, "file"] if key == "true" else ASSUMED
    if key == "methods":
        solver_class(kind)
    elif kind not in known:
        raise ValueError(f"got the {key} operator {kind!r}; use one of {', '.join(known)}")
    elif kind == "file" and "file" not in settings:
        raise ValueError(f"an operator of kind 'file' in [[{key}]] needs file = \"...\"")
    for name in settings.keys() & _PATHS:
        settings[name] = _path(_expect(name, settings[name], str), path)
    return Entry(_expect("name", settings.pop("name", kind), str), kind, settings)


def _path(value: str, suite: Path) -> Path:
    return suite.parent / Path(value.replace("\\", "/")).expanduser()


def _expect(key: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"got {value!r} for {key}; give {getattr(kind, '__name__', 'a number')}")
    return value
