import json
import re

from launcher.spec import load_spec
from launcher.spec.reference import spec_reference
from tests.support.pool import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_spec_reference_is_current():
    assert (ROOT / "docs" / "spec.md").read_text(encoding="utf-8") == spec_reference(), "run `make generated`"


def test_the_specs_in_the_docs_are_valid():
    least = {"model": {"name": "org/model"}, "data": {"train": "train.jsonl"}, "output_dir": "run"}
    blocks = [block for page in PAGES for block in re.findall(r"```json\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len([load_spec(least | json.loads(block)) for block in blocks]) > 3


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
