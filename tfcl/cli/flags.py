"""Defines and parses absl flags from option dataclasses."""

import contextlib
import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

from tfcl import __version__
from tfcl.cli.flagfiles import read_flagfile
from tfcl.cli.plugins import load_plugins
from tfcl.common.errors import UserError, format_suggestion
from tfcl.data.readers.columns import Columns
from tfcl.experiment.settings import DataOptions, Experiment, Protocol
from tfcl.extractors.options import ExtractorOptions
from tfcl.methods import METHODS, Training
from tfcl.methods.options import MethodOptions
from tfcl.model.settings import Settings
from tfcl.options import OptionError, Options, format_value, option

EXPERIMENT_OPTION_GROUPS = (DataOptions, Columns, Protocol, Training, ExtractorOptions)


class PluginOptions(Options):
    plugins: tuple[str, ...] = option(
        (), "Python files or modules that register methods, as in my_methods.py,a.module."
    )


def get_method_by_flag() -> dict[str, str]:
    """Returns the name of the method for each method-specific flag, such as `ar` for `ar_top`."""
    return {
        f"{method}_{name}": method
        for method, entry in METHODS.items()
        for name in entry.options.get_names()
    }


@dataclasses.dataclass(frozen=True)
class Flags:
    """Parsed flags.

    Attributes:
        values: The value of each flag that was set, by name.
        command_line_names: The flags that were set on the command line, not by a flagfile.
        plugins: The paths and module names of the loaded plugins.
    """

    values: Mapping[str, Any]
    command_line_names: frozenset[str] = frozenset()
    plugins: tuple[str, ...] = ()

    def get_values(self, options_class: type[Options], prefix: str = "") -> dict[str, Any]:
        return {
            name: self.values[prefix + name]
            for name in options_class.get_names()
            if prefix + name in self.values
        }

    def create_options[OptionsT: Options](
        self, options_class: type[OptionsT], prefix: str = ""
    ) -> OptionsT:
        with _convert_option_errors(prefix):
            return options_class(**self.get_values(options_class, prefix))

    def create_method_options(self, method: str) -> MethodOptions:
        """Returns the options of `method`.

        Another method's flag is an error on the command line. In a flagfile it is ignored, since
        one flagfile may configure several methods.
        """
        for name in sorted(self.command_line_names):
            if (flag_method := get_method_by_flag().get(name, method)) != method:
                raise UserError(
                    f"--{name} belongs to {flag_method}, but the method is {method}. "
                    "Remove it or change --method."
                )
        return self.create_options(METHODS[method].options, f"{method}_")

    def create_settings(self) -> Settings:
        training = self.create_options(Training)
        options = self.create_method_options(training.method)
        return Settings(training, self.create_options(ExtractorOptions), options)

    def create_experiment(self) -> Experiment:
        model = self.create_settings()
        protocol = self.create_options(Protocol)
        if protocol.domains and "split" not in self.values:
            protocol = dataclasses.replace(protocol, split="joint")
        return Experiment(
            self.create_options(DataOptions),
            protocol,
            model,
            self.create_options(Columns),
            self.plugins,
        )


@contextlib.contextmanager
def _convert_option_errors(prefix: str) -> Iterator[None]:
    """Converts an `OptionError` to a `UserError` that names the flag `--{prefix}{option}`."""
    try:
        yield
    except OptionError as error:
        raise UserError(f"--{prefix}{error.name} {error.problem}") from None


def parse_flags(
    arguments: Sequence[str], usage: str | None, groups: Sequence[type[Options]]
) -> Flags:
    """Parses the arguments and loads their plugins. `--help` and `--version` print and exit.

    Args:
        arguments: The command line without the program name. A later flag overrides an earlier one.
        usage: The text that `--help` prints before the flags.
        groups: The option classes whose fields are flags. `Training` adds every method's flags.
    """
    expanded = _expand_flagfiles(arguments)
    if "--version" in expanded:
        print(f"tfcl {__version__}")
        raise SystemExit(0)
    # Plugins are loaded first, since their methods define flags.
    plugins = load_plugins(_parse_plugin_names(expanded))
    fields = collect_fields((*groups, PluginOptions))
    if set(expanded) & {"-h", "-help", "--help", "--helpshort", "--helpfull"}:
        print(_format_help(usage or "", fields))
        raise SystemExit(0)

    spellings = {
        f"--{prefix}{name}": f"--{name}={not prefix}"
        for name, field in fields.items()
        if field.type == bool | None  # absl has no boolean flag that can be unset.
        for prefix in ("", "no")
    }
    expanded = [spellings.get(argument, argument) for argument in expanded]
    registry = absl_flags.FlagValues()
    for name, field in fields.items():
        define_flag: Any = (
            absl_flags.DEFINE_boolean if field.type is bool else absl_flags.DEFINE_multi_string
        )
        define_flag(name, None, field.metadata["help"], flag_values=registry, module_name=__name__)
    try:
        _, *positional_arguments = registry(["tfcl", *expanded])
    except absl_flags.UnrecognizedFlagError as error:
        valid_flags = [f"--{name}" for name in fields]
        raise UserError(
            f"Unknown flag --{error.flagname}; "
            f"see --help.{format_suggestion(f'--{error.flagname}', valid_flags)}"
        ) from None
    except absl_flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    if positional_arguments:
        raise UserError(
            f"Unexpected argument {positional_arguments[0]!r}. Write flags as --name=value."
        )

    values = {}
    for name, field in fields.items():
        if registry[name].present and name != "plugins":
            value: Any = registry[name].value
            values[name] = value if field.type is bool or field.metadata["repeated"] else value[-1]
    argument_names = {
        argument.lstrip("-").partition("=")[0] for argument in arguments if argument.startswith("-")
    }
    command_line_names = frozenset(name for name in values if {name, f"no{name}"} & argument_names)
    return Flags(values, command_line_names, plugins)


def _expand_flagfiles(arguments: Sequence[str]) -> list[str]:
    expanded = []
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag in ("--flagfile", "-flagfile"):
            expanded += read_flagfile(value if equals else next(remaining, ""))
        else:
            expanded.append(argument)
    return expanded


def _parse_plugin_names(arguments: list[str]) -> tuple[str, ...]:
    plugin_list = ""
    for argument, next_argument in itertools.pairwise([*arguments, ""]):
        flag, equals, value = argument.partition("=")
        if flag in ("--plugins", "-plugins"):
            plugin_list = value if equals else next_argument
    return PluginOptions.from_dict({"plugins": plugin_list}).plugins


def collect_fields(groups: Sequence[type[Options]]) -> dict[str, dataclasses.Field[Any]]:
    """Returns the groups' fields by flag name, with every method's if `Training` is a group."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group)}
    for method, entry in METHODS.items() if Training in groups else ():
        for field in dataclasses.fields(entry.options):
            if fields.setdefault(f"{method}_{field.name}", field) is not field:
                raise UserError(
                    f"The flag --{method}_{field.name} of the method {method} is already defined. "
                    "Rename the method or its option."
                )
    return fields


def _format_help(usage: str, fields: Mapping[str, dataclasses.Field[Any]]) -> str:
    lines = [usage.strip(), "", "Flags:", "  --flagfile=", "      Read flags from a file."]
    section = None
    method_by_flag = get_method_by_flag()
    for name, field in fields.items():
        if method_by_flag.get(name) != section:
            section = method_by_flag.get(name)
            lines += ["", f"With --method={section}:"]
        lines.append(f"  --{name}={format_value(field.default)}")
        lines.append(textwrap.indent(textwrap.fill(field.metadata["help"], 90), " " * 6))
    return "\n".join(lines)
