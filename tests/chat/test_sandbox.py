"""A template cannot take more time or memory than it is allowed, by any operator, filter, test or method."""

import tracemalloc
from contextlib import suppress

import pytest
from jinja2.filters import FILTERS
from jinja2.tests import TESTS

from pymoe.chat import allowance, costs, sandbox
from pymoe.errors import InputError, ModelError

LENGTH = 1 << 15


def render(source, **variables):
    return sandbox.render_template(sandbox.compile_template(source), {"messages": [{"content": "a"}], **variables})


@pytest.fixture
def peak(monkeypatch):
    """Lowers the limits, and gives the most memory that a compiled template takes, as a multiple of its allowance."""
    monkeypatch.setattr(allowance, "MAX_LENGTH", LENGTH)
    monkeypatch.setattr(costs, "MAX_LENGTH", LENGTH)
    monkeypatch.setattr(allowance, "MAX_BYTES", 4 * LENGTH)
    monkeypatch.setattr(allowance, "_FIRST_SWEEP", LENGTH)

    monkeypatch.setattr(sandbox._Sandbox, "handle_exception", lambda *_, **__: "")  # which is slow to trace

    def measure(template, **variables):
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        with suppress(InputError):
            sandbox.render_template(template, variables)
        return (tracemalloc.get_traced_memory()[1] - before) / (4 * LENGTH)

    tracemalloc.start(1)
    yield measure
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('No\\nway') }}", "rejects this conversation: No way"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "failed"),
        ("{% for a in range(99) %}" * 5 + "{% endfor %}" * 5, "did not finish"),
        ("{% set a = [] %}{% set b = [a] %}{{ a.append(1) }}", "unsafe"),
        ("{% macro m(n) %}{% if n %}{{ m(n - 1) ~ m(n - 1) }}{% endif %}{% endmacro %}{{ m(40) }}", "did not finish"),
        ("{% set n = namespace(s='a') %}{% for _ in range(20) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "at most"),
        ("{% set s = 'a' * 999 %}{% for _ in range(999) %}{{ s }}{% endfor %}", "at most"),
        ("{{ 'a' * 10 ** 8 }}", "too large"),
        ("{{ 9 ** 99999 }}", "too large"),
        ("{{ 'a' | center(width=99999999) }}", "too large"),
    ],
)
def test_a_runaway_template_is_stopped(source, message, monkeypatch):
    monkeypatch.setattr(allowance, "MAX_LENGTH", 10_000)
    if message == "did not finish":
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match=message):
        render(source)


@pytest.mark.parametrize(
    "source", ["{% if %}", "{{ 1 | nonesuch }}", "{% break %}", "a" * 300_000, "{{a}}" * 17_000], ids=range(5)
)
def test_a_malformed_template_is_the_models_fault(source):
    with pytest.raises(ModelError, match=r"malformed|at most"):
        render(source)


@pytest.mark.parametrize(
    "body",
    [
        "{{ " + " ~ ".join("s" * 200) + " }}",
        "{{ ([s] * 200) | string }}",
        "{% for _ in range(12) %}{% set n.x = [n.x, n.x] %}{% endfor %}{{ n.x }}",
        "{% for _ in range(200) %}{% set n.x = namespace(a=n.x, b=s + 'a') %}{% endfor %}",
        "{% for _ in range(200) %}{% set n.x = namespace(a=n.x, b=s[1:]) %}{% endfor %}",
        "{% for _ in range(200) %}{% set n.x = namespace(a=n.x, b=(s + 'a').split('!')[0]) %}{% endfor %}",
        "{% for _ in range(12) %}{% set n.x = namespace(a=n.x, b=n.x) %}{% endfor %}{{ {}[n].a }}",
        "{% set l = [] %}{% for _ in range(200) %}{{ l.append(s) }}{% endfor %}{{ l }}",
        "{% macro m(t, k) %}{% if k %}{{ m(t + 'a', k - 1) }}{% endif %}{% endmacro %}{{ m(s, 80) }}",
        "{% macro m() %}{{ varargs }}{% endmacro %}{{ m(" + "s, " * 200 + ") }}",
        "{% macro m() %}{% endmacro %}{{ m(*s) }}",
        "{% set t %}{% for _ in range(200) %}{{ [s[:9999]] }}{% endfor %}{% endset %}",
        "{% for c in s %}{{ loop.length }}{% break %}{% endfor %}",
        "{% for c in [s] recursive %}{{ loop(c) if loop.depth == 1 else loop.length }}{% break %}{% endfor %}",
        "{{ ('{0.x}' * 200).format(n) }}",
        "{{ ([n] * 200) | join(attribute='x') }}",
        "{{ '{:{}{}}'.format(1, 999, 99999) }}",
        "{{ '%*d' % (99999999, 1) }}",
        "{{ '%((a))99999999d' % {'(a)': 1} }}",
        "{{ range(200) | map('string') | map('replace', '1', s) | list }}",
        "{{ range(200) | map(attribute='x', default=s) | join }}",
        "{{ ([0] * 200) | tojson(separators=(s, s)) }}",
        "{{ s[:200].translate({128512: s}) }}",
        "{{ {}.fromkeys(range(200), s) }}",
        "{{ ([s[:999]] * 9) | sort(attribute='x,' * 2000) }}",
    ],
    ids=lambda body: body[:60],
)
def test_no_statement_outgrows_the_allowance(body, peak):
    template = sandbox.compile_template("{% set n = namespace(x=s) %}" + body)
    assert peak(template, s="😀" * (LENGTH // 2)) < 3


def test_no_operation_outgrows_the_allowance(peak):
    """Every one that Jinja or Python offers, so that a new one is tried too."""
    tracemalloc.stop()
    uses = [f"v | {name}(*a)" for name in [*FILTERS, "from_json"]]
    uses += [f"[v] | select('{name}', *a) | list" for name in TESTS]
    uses += [f"v {operator} a[0]" for operator in ("+", "-", "*", "/", "//", "%", "**", "~")]
    templates = {use: sandbox.compile_template(f"{{{{ {use} }}}}") for use in uses}
    method = sandbox.compile_template("{{ v[name](*a) }}")
    long, huge = "😀" * 500, 10**7
    values = [
        "😀 \n\t" * 250,
        "😀 \n" * 10_000,
        f"%{huge}s{{:{huge}}}",
        "{0}%(a)s" * 150,
        [long[:2]] * 500,
        {"a": long},
        7,
    ]
    arguments = [(), (huge,), (long,), ("😀", long), (1, 1, long), (huge, long), ([long[:1]] * 500,), ({"a": long},)]
    tracemalloc.start(1)
    for v in values:
        some = arguments if len(str(v)) < LENGTH // 2 else arguments[:3]
        names = [name for name in dir(v) if not name.startswith("_")]
        for use, template in [*templates.items(), *((name, method) for name in names)]:
            for a in some:
                assert peak(template, v=v, a=a, name=use) < 3, (use, str(v)[:20], str(a)[:20])


def test_what_is_no_longer_used_is_not_held_against_a_template():
    source = (
        "{% set n = namespace(s='') %}{% for _ in range(400) %}{% set n.s = n.s + s %}{% endfor %}{{ n.s | length }}"
    )
    assert render(source, s="a" * 2500) == "1000000"


def test_ordinary_operations_work_on_a_long_message():
    source = (
        "{% set t = s.split('</think>')[-1].lstrip('\\n') | trim | replace('a', 'bc') | indent(2) | upper %}"
        "{{ ['{}: {}'.format(1, t), '%s' % t] | join(', ') | tojson | length }}"
    )
    assert int(render(source, s="a few words\n" * 100_000)) > 2_400_000
