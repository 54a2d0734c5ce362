import pytest

from tests.compatibility.table import PAGE, line
from tests.compatibility.templates import STOPS, check_published


@pytest.mark.parametrize("name", STOPS)
def test_each_answer_follows_the_prompt_that_a_server_would_send_as_the_docs_say(name, tmp_path, public_data):
    assert line(name, check_published(name, tmp_path, public_data)) in PAGE.read_text(encoding="utf-8")
