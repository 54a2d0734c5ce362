import pytest

from tests.compatibility.families import ALL_SHAPES, check_family
from tests.compatibility.table import PAGE, line


@pytest.mark.parametrize("name", ALL_SHAPES)
def test_a_family_trains_and_exports_as_stock_libraries_would_and_as_the_docs_say(name, tmp_path):
    assert line(name, check_family(name, tmp_path)) in PAGE.read_text(encoding="utf-8")
