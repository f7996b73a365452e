"""Claims training.log for training_scripts/launcher.sh, by the rules of every other file in the folder."""

import io
import os
import sys
from contextlib import redirect_stdout

from utils.atomic import replace_file
from utils.errors import UserError
from utils.output.folder import check_writable, refuse_collisions
from utils.output.inputs import refuse_input_as_output, refuse_replacing_inputs
from utils.output.ownership import RECIPE_LOG, add_to_record, own_paths
from utils.settings import Settings
from utils.settings.command_line import parse_settings

NO_LOG, REFUSED = 1, 2  # exit codes


def claim_log(settings: Settings) -> None:
    folder = settings.output_dir
    path = folder / RECIPE_LOG
    check_writable(folder, "--output_dir")
    refuse_replacing_inputs(settings, [path], None)
    if os.path.lexists(path) and path not in own_paths(folder):
        refuse_collisions([path])
    folder.mkdir(parents=True, exist_ok=True)
    add_to_record(folder, [path])
    # Appending would change a copy made of hard links too.
    if path.exists() and (path.stat().st_nlink > 1 or not os.access(path, os.W_OK)):
        replace_file(path, path.read_bytes())


def main() -> None:
    """Prints the output folder that main.py's flags give. Their own mistakes are left for main.py to name."""
    try:
        with redirect_stdout(io.StringIO()):
            settings = parse_settings()
        refuse_input_as_output(settings)
    except (UserError, SystemExit):
        sys.exit(NO_LOG)
    try:
        claim_log(settings)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(REFUSED)
    sys.stdout.buffer.write(os.fsencode(settings.output_dir))
