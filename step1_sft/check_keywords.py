"""A script that checks the keywords of `train` with the trainer's own code. It reads and prints JSON."""

import json
import sys
from typing import Any


def check(keywords: dict[str, Any], needs_cache: bool) -> dict[str, Any]:
    from utils.errors import UserError
    from utils.settings.sources import make_settings, read_keywords

    try:
        values = read_keywords(keywords)
        settings = make_settings(values)
        answer = {
            "values": values,
            "output_dir": settings.output_dir.absolute(),
            "has_result": not settings.check and settings.preview_data is None,
        }
        if needs_cache:
            from utils.data.cache import private_folder

            answer["cache"] = private_folder(settings.data_output_path).absolute()
        return answer
    except UserError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    sys.path.insert(0, request["app"])
    print(json.dumps(check(request["keywords"], request["needs_cache"]), default=str))
