import re
from pathlib import Path

import pytest
from support import start

MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()


@pytest.mark.parametrize("number", range(4))
def test_the_examples_of_the_manual(number):
    examples = re.findall(r"(?s)```python\n(.*?)```", MANUAL)
    process = start(examples[number])
    _, stderr = process.communicate()
    assert len(examples) == 4 and process.returncode == 0, stderr
