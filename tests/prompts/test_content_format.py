"""A template gets message content as a list or as a string, by vLLM's rules."""

import pytest

from extproc.prompts.template import ChatTemplate


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% set a = messages[1:] %}{% for m in a %}{% for p in m['content']|list %}{% endfor %}{% endfor %}", True),
        (
            "{% macro f(c) %}{% for p in c %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
            True,
        ),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False),
        ("{% for p in content %}{% endfor %}", True),
    ],
)
def test_content_format_is_read_from_the_template(text, parts):
    assert ChatTemplate(text).wants_parts is parts
