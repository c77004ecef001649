import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def verdicts(tmp_path):
    """Runs one of the scripts that write verdicts, and returns them."""

    def run(script, *arguments):
        file = tmp_path / "verdicts.json"
        script = Path(__file__).with_name("scripts") / script
        subprocess.run([sys.executable, script, *map(str, arguments), file], check=True)
        return json.loads(file.read_text())

    return run
