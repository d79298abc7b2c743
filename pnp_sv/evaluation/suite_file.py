"""Reading a suite from TOML. All that can be checked before any work is checked here.

Each kind of table in the file is a pydantic model. A key that a table leaves out is None there, and
gets its default from `Suite`, or from the function that the table's settings are passed to. The
ranges are generous, and serve only to refuse a slip before it takes hours or all the memory.
"""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from pnp_sv.denoisers.trainable import check_layer, list_layers
from pnp_sv.evaluation.suite import DERIVED_KINDS, MAX_CASES, STANDALONE_KINDS, Entry, Suite
from pnp_sv.networks import ShiVaNet
from pnp_sv.optics import Microscope
from pnp_sv.registry import solver_class
from pnp_sv.solvers.plug_and_play import PlugAndPlay

_BUILT_IN_FOLDER = Path(__file__).with_name("suites")
_MAX_BYTES = 2**20
_MAX_VOXELS = 2**27
_MAX_SEEDS = 100
_VOLUME_KINDS = "microscope", "file", "true", "centre"
# This matches a key of over 16 parts. tomllib's memory grows with the square of their number.
_LONG_KEY = re.compile(r"""(\.[ \t]*+([\w-]++|"([^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}""")
# What a message asks for, by the type of pydantic's error.
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list",
    "model_type": "a table",
}


def built_in_suites() -> dict[str, Path]:
    """The files of the suites that ship with the package, by name."""
    return {path.stem: path for path in sorted(_BUILT_IN_FOLDER.glob("*.toml"))}


def read_suite(name: str | Path) -> Suite:
    """Read a TOML file, or a built-in suite by its name."""
    built_in = built_in_suites()
    path = Path(name) if Path(name).is_file() else built_in.get(str(name))
    if path is None:
        names = ", ".join(built_in)
        raise ValueError(f"got the suite {str(name)!r}; give a TOML file, or one of {names}")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, the limit for a suite")
    try:
        return parse_suite(path.read_text("utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from error


def parse_suite(text: str, path: Path) -> Suite:
    """Parse and check the ``text`` of the file at ``path``. Paths in it are relative to that."""
    try:
        if long_key := _LONG_KEY.search(text):
            line = text.count("\n", 0, long_key.start()) + 1
            raise ValueError(f"line {line} has a key of over 16 dotted parts")
        table = _SuiteTable.model_validate(tomllib.loads(text), context={"folder": path.parent})
        suite = table.to_suite(default_name=path.stem)
        _check_consistency(suite)
    except ValidationError as error:
        raise ValueError(f"cannot read {path}: {_one_line(error)}") from error
    except (ValueError, RecursionError) as error:
        bad_escape = "scape" in str(error) or "hex value" in str(error)
        hint = "; write Windows paths in single quotes" if bad_escape else ""
        raise ValueError(f"cannot read {path}: {error}{hint}") from error
    return suite


def _between(least: float, most: float) -> WrapValidator:
    """A check of a number's range, which leaves a whole number whole."""

    def check(number: Any, check_type: Any, info: ValidationInfo) -> Any:
        if not least <= check_type(number) <= most:
            raise ValueError(f"got {info.field_name} = {number}; give {least:g} to {most:.10g}")
        return number

    return WrapValidator(check)


def _as_list(value: Any, info: ValidationInfo) -> list[Any]:
    if value == []:
        raise ValueError(f"{info.field_name} is empty")
    return value if isinstance(value, list) else [value]


def _distinct_noise_levels(levels: list[float], info: ValidationInfo) -> list[float]:
    if not all(0 <= level < 1 for level in levels):
        raise ValueError(
            f"got {info.field_name} = {levels}; give values below 1, with a decimal point"
        )
    return list(dict.fromkeys(levels))


def _resolve_path(text: str, info: Any) -> Path:
    return info.context["folder"] / Path(text.replace("\\", "/")).expanduser()


_Item = TypeVar("_Item")
_OneOrMore = Annotated[list[_Item], BeforeValidator(_as_list)]
_NoiseLevels = Annotated[_OneOrMore[float], AfterValidator(_distinct_noise_levels)]
_FilePath = Annotated[str, AfterValidator(_resolve_path)]
_Seed = Annotated[int, _between(0, 2**32)]
_Steps = Annotated[int, _between(1, 10**9)]


class _Table(BaseModel, strict=True, extra="forbid"):
    def stated(self, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """The keys that the file has in this table, with their values."""
        return {key: value for key, value in self if value is not None and key not in without}


class _OperatorTable(_Table, extra="allow"):
    """One of ``[[assumed]]``. Any further keys are checked when the operator is built."""

    kind: str
    name: str | None = None
    file: _FilePath | None = None
    psfs: _FilePath | None = None
    psf_size: Annotated[int, _between(1, 1025)] | None = None
    nodes: Annotated[int, _between(1, 64)] | None = None
    scale: Annotated[float, _between(-100, 100)] | None = None
    rms: Annotated[float, _between(0, 100)] | None = None
    shrink: Annotated[float, _between(0.01, 100)] | None = None
    length: Annotated[float, _between(0, 1024)] | None = None
    angle: Annotated[float, _between(-360, 360)] | None = None
    feather: Annotated[float, _between(0, 1024)] | None = None
    rank: Annotated[int, _between(1, 4096)] | None = None
    layers: Annotated[int, _between(1, 64)] | None = None
    downsample: Annotated[int, _between(1, 8192)] | None = None
    max_parameters: Annotated[float, _between(1, 1e10)] | None = None
    pair_noise: Annotated[float, _between(0, 1)] | None = None
    seconds: Annotated[float, _between(0.001, 1e7)] | None = None
    steps: _Steps | None = None
    seed: _Seed | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"kind": value}
        return {"kind": "file", **value} if isinstance(value, dict) and "file" in value else value

    @field_validator("psf_size", mode="wrap")
    @classmethod
    def _leave_to_microscope(cls, size: Any, check: Any, info: ValidationInfo) -> Any:
        """A microscope's ``psf_size`` may be a list, which the microscope checks."""
        return size if info.data.get("kind") == "microscope" else check(size)

    def to_entry(self, section: str, kinds: tuple[str, ...]) -> Entry:
        """The entry for the file's ``section``, in which only these ``kinds`` are allowed."""
        if self.kind not in kinds:
            raise ValueError(
                f"got the {section} operator {self.kind!r}; use one of {', '.join(kinds)}"
            )
        if self.kind == "file" and self.file is None:
            raise ValueError(f"an operator of kind 'file' in [[{section}]] needs file = \"...\"")
        if self.kind == "microscope":
            optics = self.stated(without=("kind", "name", "noise", "psf_size"))
            try:
                Microscope(**optics)
            except TypeError as error:
                raise ValueError(f"a microscope does not take {optics} ({error})") from error
        name = self.kind if self.name is None else self.name
        return Entry(name, self.kind, self.stated(without=("kind", "name")))


class _TrueOperatorTable(_OperatorTable):
    """One of ``[[true]]``."""

    noise: _NoiseLevels | None = None

    def to_entry(self, section: str, kinds: tuple[str, ...]) -> Entry:
        entry = super().to_entry(section, kinds)
        settings = self.stated(without=("kind", "name", "noise"))
        return replace(entry, settings=settings, noise=self.noise or [])


class _TrainTable(_Table):
    """A method's ``train`` table. The trainer checks the values that have no type here."""

    steps: _Steps | None = None
    minutes: Any = None
    learning_rate: Any = None
    warmup: Any = None
    batch: Annotated[int, _between(1, 4096)] | None = None
    scenes: Annotated[int, _between(0, 10**4)] | None = None
    device: Any = None
    network: Any = None
    preset: Any = None
    noise: Any = None
    layer: Any = None
    patch: Annotated[int, _between(1, 8192)] | None = None
    search: Annotated[int, _between(0, 1000)] | None = None


class _MethodTable(_Table, extra="allow"):
    """One of ``[[methods]]``. Any further keys are settings of its solver."""

    solver: str
    name: str | None = None
    assumed: _OneOrMore[str] | None = None
    train: _TrainTable = _TrainTable()
    seeds: int = 1
    textbook: bool | None = None
    weights: _FilePath | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"solver": value} if isinstance(value, str) else value

    def to_entries(self) -> list[Entry]:
        """One entry, or one for each layer if ``train`` lists several or asks for "all"."""
        trainable = issubclass(solver_class(self.solver), PlugAndPlay | ShiVaNet)
        settings = self.stated(without=("solver", "name", "assumed", "train", "seeds"))
        train = self.train.stated()
        if not 1 <= self.seeds <= (_MAX_SEEDS if train else 1):
            raise ValueError(
                f"got seeds = {self.seeds}; give 1 to {_MAX_SEEDS}, to a method that trains"
            )
        if train and (not trainable or settings.keys() & {"weights", "denoiser"}):
            raise ValueError(
                f"{self.solver!r} has nothing to train: it takes no network, or is given one"
            )
        name = self.solver if self.name is None else self.name
        assumed = self.assumed or []
        entry = Entry(name, self.solver, settings, assumed=assumed, train=train, seeds=self.seeds)

        layers = list_layers() if train.get("layer") == "all" else train.get("layer", [])
        if not isinstance(layers, list):
            check_layer(layers)
            return [entry]
        entries = []
        for layer in layers:
            check_layer(layer)
            entries.append(replace(entry, name=f"{name} {layer}", train=train | {"layer": layer}))
        return entries or [entry]


class _SuiteTable(_Table):
    """The top level of a suite's file."""

    name: str | None = None
    true: _OneOrMore[_TrueOperatorTable]
    assumed: _OneOrMore[_OperatorTable] | None = None
    methods: _OneOrMore[_MethodTable] | None = None
    noise: _NoiseLevels | None = None
    images: _OneOrMore[_FilePath] | None = None
    training_images: _OneOrMore[_FilePath] | None = None
    size: Annotated[int, _between(16, 8192)] | None = None
    planes: Annotated[int, _between(2, 4096)] | None = None
    photons: Annotated[float, _between(0, 1e9)] | None = None
    pairs: Annotated[int, _between(1, 4096)] | None = None
    colour: bool | None = None
    seed: _Seed | None = None
    notes: str | None = None
    limit: Annotated[int, _between(1, MAX_CASES)] | None = None
    denoising: float | None = None
    quoted: list[list[Any]] = []

    @field_validator("denoising")
    @classmethod
    def _check_noise_level(cls, sigma: float, info: ValidationInfo) -> float:
        return _distinct_noise_levels([sigma], info)[0]

    def to_suite(self, default_name: str) -> Suite:
        arguments: dict[str, Any] = {"name": default_name} | self.stated()
        arguments["true"] = [table.to_entry("true", STANDALONE_KINDS) for table in self.true]
        if self.assumed:
            kinds = DERIVED_KINDS + STANDALONE_KINDS
            arguments["assumed"] = [table.to_entry("assumed", kinds) for table in self.assumed]
        if self.methods:
            arguments["methods"] = [entry for table in self.methods for entry in table.to_entries()]
        arguments["quoted"] = [[str(cell) for cell in row] for row in self.quoted]
        return Suite(**arguments)


def _one_line(error: ValidationError) -> str:
    """Describe one of pydantic's errors. An unknown key comes first, as it can cause the others."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    *parents, key = [part for part in problem["loc"] if isinstance(part, str)]
    match problem["type"]:
        case "value_error":
            return str(problem["ctx"]["error"])
        case "extra_forbidden" if parents:
            keys = ", ".join(_TrainTable.model_fields)
            return f"unknown key {key!r} in train; the keys are {keys}"
        case "extra_forbidden":
            return f"unknown key {key!r}; the keys are {', '.join(_SuiteTable.model_fields)}"
        case "missing" if parents:
            return f"one of [[{parents[0]}]] has no {key}"
        case "missing":
            return "it has no [[true]] operator"
    expected = _EXPECTED.get(problem["type"])
    advice = f"give {expected}" if expected else problem["msg"]
    return f"got {problem['input']!r} for {key}; {advice}"


def _check_consistency(suite: Suite) -> None:
    """Check what involves more than one key."""
    for section in ("true", "assumed", "methods"):
        entries = getattr(suite, section)
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError(f"two of [[{section}]] have the same name; give each its own")
    if len({len(row) for row in suite.quoted}) > 1:
        raise ValueError("the rows of quoted differ in length")
    # The first test is quick, and bounds the time that the second takes.
    if len(suite.assumed) * len(suite.methods) > MAX_CASES or suite.cases_per_image > MAX_CASES:
        raise ValueError(f"it has more than {MAX_CASES} cases for each image")
    names = {entry.name for entry in suite.assumed}
    if unknown := {name for method in suite.methods for name in method.assumed} - names:
        choices = ", ".join(sorted(names))
        raise ValueError(f"a method assumes {min(unknown)!r}; use one of {choices}")
    if suite.planes:
        _check_volumes(suite)


def _check_volumes(suite: Suite) -> None:
    if suite.planes * suite.size**2 > _MAX_VOXELS:
        raise ValueError(f"got {suite.planes} planes of size {suite.size}; the limit is 2²⁷ voxels")
    kinds = [entry.kind for entry in suite.true + suite.assumed]
    only_2d = [f"the operator {kind!r}" for kind in kinds if kind not in _VOLUME_KINDS]
    for method in suite.methods:
        if method.train or solver_class(method.kind) is ShiVaNet:
            only_2d.append(f"the method {method.name!r}")
    only_2d += [key for key in ("colour", "denoising") if getattr(suite, key)]
    if only_2d:
        raise ValueError(
            f"{only_2d[0]} is for 2-D frames; with planes, use the operators "
            f"{', '.join(_VOLUME_KINDS)}, and methods that train nothing"
        )
