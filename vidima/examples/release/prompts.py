from pydantic import BaseModel

from vidima import Prompt


class Module(BaseModel):
    source: str


PLAN = Prompt(
    "plan_package",
    """\
Plan a Python package called {{ package }}, with one function, convert(text: str) -> str.
In two or three sentences, say what it should do. It is to behave like this:

Example: {{ example.model_dump_json() }}
""",
    version="1",
)

BUILD = Prompt(
    "build_package",
    """\
Write the whole source of a Python module with one function, convert(text: str) -> str. Use the standard library alone.

Plan: {{ plan | tojson }}
Example: {{ example.model_dump_json() }}
{% if previous %}

The last build was: {{ previous | tojson }}
{% endif %}
{% if misses %}

Earlier builds failed these tests:
{% for miss in misses %}
Example: {{ miss.model_dump_json() }}
{% endfor %}
{% endif %}
{% for comment in feedback %}
A reviewer asked: {{ comment | tojson }}
{% endfor %}
""",
    version="1",
)
