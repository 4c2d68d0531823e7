"""The sandbox's shortcuts give what Jinja's own sandbox gives."""

import jinja2.sandbox
import pytest

from extproc.prompts.errors import TokenizeError
from extproc.prompts.template import ChatTemplate

TEXT = {"text": " a,b,c "}


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(2) %}{% set comma = ',' %}{{ text.strip().split(comma) }}{% endfor %}",
        "{% for _ in range(2) %}{{ text.split(',', maxsplit=1) }}{% endfor %}",
        "{{ text.upper() }} {{ '{}!'.format(text) }} {{ (text | safe).replace('a', '<') }}",
        "{{ text.__class__ }}{{ text.strip.__self__ }}{{ '{0.__class__}'.format(text) }}",
    ],
)
def test_string_methods_behave_as_in_jinjas_sandbox(source):
    expected = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(source).render(TEXT)
    assert ChatTemplate(source).render(TEXT) == expected


def test_a_template_cannot_change_its_variables():
    with pytest.raises(TokenizeError, match="SecurityError"):
        ChatTemplate("{{ messages.append(1) }}").render({"messages": []})
