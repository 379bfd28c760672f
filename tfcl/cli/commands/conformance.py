"""Checks that a method learns, saves, resumes, grows and exports as every method must.

python -m tfcl.conformance --plugins=my_methods.py --method=nearest
"""

import tempfile
import textwrap
from pathlib import Path

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flags import parse_flags
from tfcl.common.errors import UserError
from tfcl.methods import Training
from tfcl.options import Options, option


class ConformanceOptions(Options):
    forgetful: bool = option(False, "The method may forget its first task, as fine-tuning does.")


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [ConformanceOptions, Training])
    settings = flags.create_settings()
    forgetful = flags.create_options(ConformanceOptions).forgetful

    start_tensorflow()
    from tfcl.testing import CHECKS, MethodFixture

    failure_count = 0
    learner_settings = settings.training.to_dict() | settings.options.to_dict()
    with tempfile.TemporaryDirectory() as directory:
        fixture = MethodFixture(
            work_directory=Path(directory), forgetful=forgetful, **learner_settings
        )
        for check in CHECKS:
            name = check.__name__.removeprefix("check_").replace("_", " ")
            try:
                check(fixture)
                print(f"ok      {name}")
            except AssertionError as error:
                failure_count += 1
                print(f"FAILED  {name}\n{textwrap.indent(str(error).strip(), ' ' * 8)}")
    if failure_count:
        raise UserError(
            f"{settings.training.method} fails {failure_count} of {len(CHECKS)} checks."
        )
