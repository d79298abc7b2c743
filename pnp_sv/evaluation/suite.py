"""A suite: which images, operators, noise levels and methods to compare. It is read from TOML."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pnp_sv.denoisers.trainable import check_layer, list_layers
from pnp_sv.evaluation.catalogue import KINDS
from pnp_sv.evaluation.problems import PROBLEMS
from pnp_sv.networks import ShiVaNet
from pnp_sv.optics import Microscope
from pnp_sv.registry import solver_class
from pnp_sv.solvers.plug_and_play import PlugAndPlay

_BUILT_IN = Path(__file__).with_name("suites")
#: Operators that are built from their own settings, and those that follow from the true one.
BUILT, DERIVED = (*KINDS, *PROBLEMS, "file"), ("true", "centre", "single", "learned")
MAX_CASES, MAX_SEEDS = 100_000, 100
MAX_BYTES, MAX_VOXELS = 2**20, 2**27
_VOLUME_KINDS = "microscope", "file", "true", "centre"
# The least and the most of each number, wherever it stands. With whole limits, it must be whole.
_RANGES: dict[str, tuple[float, float]] = {
    "size": (16, 8192),
    "planes": (2, 4096),
    "photons": (0.0, 1e9),
    "pairs": (1, 4096),
    "seed": (0, 2**32),
    "limit": (1, MAX_CASES),
    "psf_size": (1, 1025),
    "nodes": (1, 64),
    "scale": (-100.0, 100.0),
    "rms": (0.0, 100.0),
    "shrink": (0.01, 100.0),
    "length": (0.0, 1024.0),
    "angle": (-360.0, 360.0),
    "feather": (0.0, 1024.0),
    "rank": (1, 4096),
    "layers": (1, 64),
    "downsample": (1, 8192),
    "max_parameters": (1.0, 1e10),
    "pair_noise": (0.0, 1.0),
    "seconds": (0.001, 1e7),
    "steps": (1, 10**9),
    "batch": (1, 4096),
    "patch": (1, 8192),
    "scenes": (0, 10**4),
    "search": (0, 1000),
}
# A key of over 16 parts. The memory that tomllib takes grows with the square of their number.
_LONG_KEY = re.compile(r"""(\.[ \t]*+([\w-]++|"([^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}""")
# Settings whose values are paths, relative to the suite's file.
_PATHS = ("file", "psfs", "weights")
# The keys of a method's ``train`` table.
SCHEDULE_KEYS = ("steps", "minutes", "learning_rate", "warmup")
_MODEL_KEYS = ("network", "preset", "noise", "layer", "patch", "search")
_TRAIN = (*SCHEDULE_KEYS, "batch", "scenes", "device", *_MODEL_KEYS)
_QUICK_OPERATOR = {"psf_size": 9, "scale": 0.05, "rms": 0.1, "length": 5, "rank": 8}
_QUICK_LEARNING = {"psf_size": 9, "seconds": 0.5, "rank": 2, "max_parameters": 3000}


@dataclass(frozen=True)
class Entry:
    """An operator or a method: its label, its kind, and the rest of its table.

    A true operator may have ``noise`` levels of its own. A method may be kept to some ``assumed``
    operators, and may ``train`` its network, from several ``seeds``.
    """

    name: str
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    noise: list[float] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    train: dict[str, Any] = field(default_factory=dict)
    seeds: int = 1

    def uses(self, assumed: str) -> bool:
        return not self.assumed or assumed in self.assumed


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
    #: With this many planes, the frames are volumes.
    planes: int = 0
    #: How many photons a value of 1 stands for. With 0 there is no photon noise.
    photons: float = 0.0
    pairs: int = 32
    colour: bool = False
    seed: int = 0
    notes: str = ""
    #: Use only this many test images.
    limit: int = MAX_CASES
    #: Also score each prior as a denoiser at this σ, and rank the priors.
    denoising: float = 0.0
    #: Figures from elsewhere, to show beside the results. The first row is the header.
    quoted: list[list[str]] = field(default_factory=list)

    @property
    def size_in_cases(self) -> int:
        """For each image."""
        runs = sum(m.seeds * m.uses(entry.name) for entry in self.assumed for m in self.methods)
        return (1 + runs) * sum(len(truth.noise or self.noise) for truth in self.true)

    def quick(self) -> Self:
        """A version that runs in seconds and shows only that everything works."""

        def mild(entry: Entry) -> Entry:
            if entry.kind in PROBLEMS:
                scale = 0.05 * entry.settings.get("scale", 1)
                return replace(entry, kind="seidel", settings={"scale": scale, "psf_size": 9})
            if entry.kind == "microscope":
                return replace(entry, settings=entry.settings | {"psf_size": 13})
            caps = _QUICK_OPERATOR if entry.kind in BUILT else _QUICK_LEARNING
            return replace(entry, settings=_capped(entry.settings, caps))

        def brief(method: Entry) -> Entry:
            train = _capped(method.train, {"patch": 24, "batch": 1, "search": 1})
            return replace(method, train=train and train | {"steps": 2, "scenes": 0}, seeds=1)

        true, assumed = list(map(mild, self.true[:3])), list(map(mild, self.assumed))
        small = replace(self, noise=self.noise[:1], size=40, pairs=6, limit=1)
        small = replace(small, planes=min(self.planes, 12))
        return replace(small, true=true, assumed=assumed, methods=list(map(brief, self.methods)))


def _capped(table: dict[str, Any], caps: dict[str, Any]) -> dict[str, Any]:
    return {key: min(value, caps[key]) if key in caps else value for key, value in table.items()}


def built_in_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}


def read_suite(name: str | Path) -> Suite:
    """A built-in suite by name, or a TOML file."""
    known = built_in_suites()
    path = Path(name) if Path(name).is_file() else known.get(str(name))
    if path is None:
        names = ", ".join(known)
        raise ValueError(f"got the suite {str(name)!r}; give a TOML file, or one of {names}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, the limit for a suite")
    try:
        return parse_suite(path.read_text("utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from error


def parse_suite(text: str, path: Path) -> Suite:
    """Check everything that can be checked before any work. ``path`` is where ``text`` is from."""
    try:
        if key := _LONG_KEY.search(text):
            line = text.count("\n", 0, key.start()) + 1
            raise ValueError(f"line {line} has a key of over 16 dotted parts")
        return _parse(tomllib.loads(text), path)
    except (ValueError, RecursionError) as error:
        bad_escape = "scape" in str(error) or "hex value" in str(error)
        hint = "; write Windows paths in single quotes" if bad_escape else ""
        raise ValueError(f"cannot read {path}: {error}{hint}") from error


def _parse(table: dict[str, Any], path: Path) -> Suite:
    keys = Suite.__dataclass_fields__
    if unknown := sorted(table.keys() - keys):
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(keys)}")
    if "true" not in table:
        raise ValueError("it has no [[true]] operator")
    for key, kind in {"name": str, "notes": str, "colour": bool}.items():
        _expect(key, table.get(key, kind()), kind)
    _check_ranges(table)

    for key in table.keys() & {"images", "training_images"}:
        table[key] = [_path(_expect(key, value, str), path) for value in _listed(key, table[key])]
    for key in table.keys() & {"true", "assumed", "methods"}:
        table[key] = [_entry(key, value, path) for value in _listed(key, table[key])]
        table[key] = [one for entry in table[key] for one in _by_layer(entry)]
        if len({entry.name for entry in table[key]}) < len(table[key]):
            raise ValueError(f"two of [[{key}]] have the same name; give each its own")
    if "noise" in table:
        table["noise"] = _levels("noise", table["noise"])
    _levels("denoising", [table.get("denoising", 0)])
    quoted = _expect("quoted", table.get("quoted", []), list)
    rows = [_expect("a row of quoted", row, list) for row in quoted]
    if len({len(row) for row in rows}) > 1:
        raise ValueError("the rows of quoted differ in length")
    suite = Suite(**{"name": path.stem, **table, "quoted": [list(map(str, row)) for row in rows]})
    if len(suite.assumed) * len(suite.methods) > MAX_CASES or suite.size_in_cases > MAX_CASES:
        raise ValueError(f"it has more than {MAX_CASES} cases for each image")
    names = {entry.name for entry in suite.assumed}
    if unknown := sorted({name for method in suite.methods for name in method.assumed} - names):
        raise ValueError(f"a method assumes {unknown[0]!r}; use one of {', '.join(sorted(names))}")
    if suite.planes:
        _check_volumes(suite)
    return suite


def _check_volumes(suite: Suite) -> None:
    if suite.planes * suite.size**2 > MAX_VOXELS:
        raise ValueError(f"got {suite.planes} planes of size {suite.size}; the limit is 2²⁷ voxels")
    flat = [
        f"the operator {e.kind!r}"
        for e in suite.true + suite.assumed
        if e.kind not in _VOLUME_KINDS
    ]
    flat += [
        f"the method {m.name!r}"
        for m in suite.methods
        if m.train or solver_class(m.kind) is ShiVaNet
    ]
    flat += [key for key in ("colour", "denoising") if getattr(suite, key)]
    if flat:
        raise ValueError(
            f"{flat[0]} is for 2-D frames; with planes, use the operators "
            f"{', '.join(_VOLUME_KINDS)}, and methods that train nothing"
        )


def _check_microscope(settings: dict[str, Any]) -> None:
    optics = {
        key: value for key, value in settings.items() if key not in ("name", "noise", "psf_size")
    }
    try:
        Microscope(**optics)
    except TypeError as error:
        raise ValueError(f"a microscope does not take {optics} ({error})") from error


def _check_ranges(table: dict[str, Any]) -> None:
    for key in sorted(table.keys() & _RANGES):
        least, most = _RANGES[key]
        if not least <= _expect(key, table[key], type(least) | int) <= most:
            raise ValueError(f"got {key} = {table[key]}; give {least:g} to {most:.10g}")


def _listed(key: str, value: Any) -> list[Any]:
    if value == []:
        raise ValueError(f"{key} is empty")
    return value if isinstance(value, list) else [value]


def _levels(key: str, value: Any) -> list[float]:
    levels = [float(_expect(key, level, int | float)) for level in _listed(key, value)]
    if not all(0 <= level < 1 for level in levels):
        raise ValueError(f"got {key} = {levels}; give values below 1, with a decimal point")
    return list(dict.fromkeys(levels))


def _entry(key: str, value: Any, path: Path) -> Entry:
    field_name = "solver" if key == "methods" else "kind"
    settings = {field_name: value} if isinstance(value, str) else dict(_expect(key, value, dict))
    kind = settings.pop(field_name, "file" if "file" in settings else None)
    _expect(f"the {field_name} of [[{key}]]", kind, str)
    known = BUILT if key == "true" else DERIVED + BUILT
    if key == "methods":
        solver_class(kind)
    elif kind not in known:
        raise ValueError(f"got the {key} operator {kind!r}; use one of {', '.join(known)}")
    elif kind == "file" and "file" not in settings:
        raise ValueError(f"an operator of kind 'file' in [[{key}]] needs file = \"...\"")
    for name in settings.keys() & _PATHS:
        settings[name] = _path(_expect(name, settings[name], str), path)
    own = _method_keys(kind, settings) if key == "methods" else {}
    if kind == "microscope":  # Its psf_size may be a list, which the microscope checks.
        _check_microscope(settings)
    else:
        _check_ranges(own.get("train", settings))
    if key == "true" and "noise" in settings:
        own["noise"] = _levels("noise", settings.pop("noise"))
    return Entry(_expect("name", settings.pop("name", kind), str), kind, settings, **own)


def _by_layer(entry: Entry) -> list[Entry]:
    """A method that lists several layers, or "all", is one method for each."""
    layers = entry.train.get("layer", [])
    layers = list_layers() if layers == "all" else layers
    for layer in layers if isinstance(layers, list) else [layers]:
        check_layer(layer)
    if not layers or not isinstance(layers, list):
        return [entry]
    return [
        replace(entry, name=f"{entry.name} {layer}", train=entry.train | {"layer": layer})
        for layer in layers
    ]


def _method_keys(solver: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Takes from ``settings`` what is for the harness, and not for the solver."""
    train, seeds = _expect("train", settings.pop("train", {}), dict), settings.pop("seeds", 1)
    if not 1 <= _expect("seeds", seeds, int) <= (MAX_SEEDS if train else 1):
        raise ValueError(f"got seeds = {seeds}; give 1 to {MAX_SEEDS}, to a method that trains")
    trainable = issubclass(solver_class(solver), PlugAndPlay | ShiVaNet)
    if train and (not trainable or settings.keys() & {"weights", "denoiser"}):
        raise ValueError(f"{solver!r} has nothing to train: it takes no network, or is given one")
    if unknown := sorted(train.keys() - _TRAIN):
        raise ValueError(f"unknown key {unknown[0]!r} in train; the keys are {', '.join(_TRAIN)}")
    names = _listed("assumed", settings.pop("assumed")) if "assumed" in settings else []
    _expect("textbook", settings.get("textbook", False), bool)
    return {"train": train, "seeds": seeds, "assumed": [_expect("assumed", n, str) for n in names]}


def _path(value: str, suite: Path) -> Path:
    return suite.parent / Path(value.replace("\\", "/")).expanduser()


def _expect(key: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"got {value!r} for {key}; give {getattr(kind, '__name__', 'a number')}")
    return value
