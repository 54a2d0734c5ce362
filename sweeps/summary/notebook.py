"""Shows results in a notebook as the verdict and the table of arms.

`Results` is plain data and knows nothing of the summary, so importing this module gives it the method that
Jupyter looks for. The package does that for every public name.
"""

from sweeps.folder.results import Results

# MathJax would set what stands between two of a user's dollar signs.
_PAGE = """<div class="tex2jax_ignore mathjax_ignore"><p><strong>{{ found.headline }}</strong></p>
{% for reason in found.reasons %}<p>{{ reason }}</p>{% endfor %}
{% for title, places in found.groups.items() %}{% set columns, rows = found.part(places) %}
<table>{% if not loop.first %}<caption>{{ title }}</caption>{% endif %}
<tr>{% for column in columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}</table>
{% endfor %}
{% if found.references %}<table>{% for row in found.references %}{% set tag = "th" if loop.first else "td" %}
<tr>{% for cell in row %}<{{ tag }}>{{ cell }}</{{ tag }}>{% endfor %}</tr>{% endfor %}</table>{% endif %}
<ul>{% for note in found.notes %}<li>{{ note }}</li>{% endfor %}</ul></div>"""


def shown(results: Results, **_: object) -> dict[str, str]:
    from jinja2 import Template

    from sweeps.summary.comparison import comparison

    found = comparison(results)
    return {"text/html": Template(_PAGE, autoescape=True).render(found=found), "text/plain": found.headline}


Results._repr_mimebundle_ = shown  # type: ignore[attr-defined]
