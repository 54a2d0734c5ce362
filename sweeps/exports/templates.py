"""A `Layout` in the template languages of llama.cpp (Jinja) and of Ollama (Go)."""

from sweeps.exports.prompting import Layout


def jinja_template(layout: Layout) -> str:
    text = _jinja_text
    opening = (
        "{% if messages[0].role == 'system' and messages[0].content %}"
        f"{text(layout.before_system)}{{{{ messages[0].content }}}}{text(layout.after_system)}"
        f"{{% else %}}{text(layout.opening)}{{% endif %}}"
    )
    if layout.around_answer is None:
        turns = "{{ messages[-1].content }}"
    else:
        before, after = map(text, layout.around_answer)
        turns = (
            "{% for message in messages %}{% if message.role == 'assistant' %}"
            f"{before}{{{{ message.content }}}}{after}"
            "{% elif message.role != 'system' %}{{ message.content }}{% endif %}{% endfor %}"
        )
    return f"{opening}{turns}{{% if add_generation_prompt %}}{text(layout.closing)}{{% endif %}}"


def go_template(layout: Layout) -> str:
    text = _go_text
    opening = (
        f"{{{{ if .System }}}}{text(layout.before_system)}{{{{ .System }}}}{text(layout.after_system)}"
        f"{{{{ else }}}}{text(layout.opening)}{{{{ end }}}}"
    )
    if layout.around_answer is None:
        turns = "{{ if eq (len (slice $.Messages $i)) 1 }}{{ .Content }}{{ end }}"
    else:
        before, after = map(text, layout.around_answer)
        turns = (
            f'{{{{ if eq .Role "assistant" }}}}{before}{{{{ .Content }}}}{after}'
            '{{ else if ne .Role "system" }}{{ .Content }}{{ end }}'
        )
    return f"{opening}{{{{ range $i, $_ := .Messages }}}}{turns}{{{{ end }}}}{text(layout.closing)}"


# As quoted strings, so that no white space is trimmed, and no brace of the user's is read as code.
def _jinja_text(text: str) -> str:
    return f'{{{{ "{_escaped(text)}" }}}}' if text else ""


def _go_text(text: str) -> str:
    # A Modelfile's reader drops what is not printable, such as a no-break space.
    kept = "".join(sign if sign.isprintable() else f"\\U{ord(sign):08x}" for sign in _escaped(text))
    return f'{{{{ "{kept}" }}}}' if text else ""


def _escaped(text: str) -> str:
    return text.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}))
