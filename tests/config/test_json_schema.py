"""config.schema.json, with which editors complete and check a config."""

import json
from dataclasses import asdict

import jsonschema
import yaml

from demo import load_config
from devicesafe.engine.config.parsing import parse
from rendering import SLUGS, project

DEFAULT = "configs/default.yaml"


def test_the_shipped_json_schema_is_current(cli):
    """To renew it, run `python -m SLUG schema > config.schema.json` in a generated project."""
    assert cli("schema").out == (project("denoise") / "config.schema.json").read_text()


def test_the_json_schema_checks_configs(cli):
    schema = json.loads(cli("schema").out)
    jsonschema.Draft7Validator.check_schema(schema)
    fits = jsonschema.Draft7Validator(schema).is_valid
    for task in SLUGS:
        text = (project(task) / "configs/default.yaml").read_text()
        assert text.startswith("# yaml-language-server: $schema=../config.schema.json")
        assert fits(parse(text, task))
    assert fits(asdict(load_config(DEFAULT)))
    for text in ("extends: [a, b]", "trainer: {precision: 16}", "seed: ${x}", "data_dir: a"):
        assert fits(yaml.safe_load(text)), text
    for text in ("sede: 1", "batch_size: 0", "model: unet", "trainer: {precision: bf17}"):
        assert not fits(yaml.safe_load(text)), text
    assert "over all devices" in schema["properties"]["batch_size"]["description"]
