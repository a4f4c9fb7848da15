"""What a template may use of Jinja2 and Python, against Jinja2 as transformers sets it up."""

import contextlib
import math
import random
from pathlib import Path

import pytest
import transformers
from helpers import chat, rows
from transformers.utils.chat_template_utils import _compile_jinja_template

import tokenmill

VALUES = {"s": " Zürich is  a city's name\t1 ", "small": 1e-07, "large": 2.5e20, "n": -7, "items": [3, 1e-05, "a"]}
VALUES["table"] = {"b": 1e16, "a": [None, True]}
EXPRESSIONS = r"""
s.rsplit(); s.rsplit(None, 2); s.rsplit(' ', 1); s.rsplit('i', maxsplit=1)
s.split(None, 2); s.split(maxsplit=1); s.split(sep='i')
s.partition('i'); s.rpartition('i'); s.partition('#'); s.rpartition('#'); s.removeprefix(' Z'); s.removesuffix('1 ')
s.index('i'); s.rindex('i'); s.find('i', 5); s.rfind('i', 0, -10); s.find('#'); s.count('i', 5); s.count('')
s.center(40, '*'); 'ab'.center(5); 'a'.center(4); s.ljust(40, '.'); s.rjust(40); '-5'.zfill(4); s.expandtabs(4)
s.casefold(); 'Straße'.casefold(); s.swapcase(); s.title(); s.istitle()
'A b'.title().istitle(); 'a1'.islower(); 'A1'.isupper()
'12'.isdecimal(); '_a1'.isidentifier(); s.isprintable(); ''.isdigit(); ''.isspace(); s.strip(' 1'); s.splitlines()
s.startswith(('a', ' Z')); s.replace('i', 'o', 1); '{}-{x:>4}'.format(1, x='y'); '-'.join(['a', 'b']); s.capitalize()
items.index('a'); items.count(3); items.copy(); table.copy().b; table.get('c', 1); dict.fromkeys(['a'], 1)
'%s:%d' % (s, 2); '%5.2f' % 2; '%s' % items[2]; 'a' ~ '%s' % s | upper ~ 'b'; '%(b)d' % {'b': 2}; ('%s' ~ '!') % s
'%(é)s' % {'é': 1}; '%*.*f%%' % (-7, 1, 2); 'a' % table; '{0[é]}{0.k[1]}'.format({'é': 1, 'k': 'xy'}); '%c' % 'é'
'{é!s:>{}}'.format(3, **{'é': 1}); '{{{}}}'.format(none); '{:{}.{}f}'.format(1, 5, 1); '{}'.format(missing)
n % 3; n % items[0]; 2 * n % items[0]; -n % items[0]; 7.5 % n; n % items[0] * 2; n % items | length == 2
small; large; 0.1 + 0.2; 1e15; 0.0001; items; table; small | string; 'x' ~ small ~ large
small * 2 ~ 'x' if false else 1
items | join(','); items[1] ~ ''; table.b ~ '' ~ (1 + 2) * 2; small | trim; [table] | join(attribute='b')
small | tojson
s | center(41); s | wordcount; s | int; '12.7' | int; 'ff' | int(base=16); 'x' | int(3); none | int
s | float; '1e3' | float
2.5 | round; 2.675 | round(2); 2.1 | round(0, 'ceil'); 15 | round(-1); s | truncate(12); s | truncate(12, true, '~')
'<a href="/">' | e; '<b>a</b>  b' | striptags; 1500 | filesizeformat; s | title; s | capitalize; s | indent(2, true)
'%s-%s' | format(1, 2); items | batch(2) | list; table | dictsort | first | first; none; true; [none, 'it\'s']; (1, 'a')
'<' + s | safe + '>'; '<' ~ s | safe; '<' | e | e; '<' | e | forceescape; ('<' | safe) is escaped; items | tojson | safe
'a\r\nb\x0bc\n'.splitlines(); 'a\r\nb'.splitlines(true); ['\x7f\xa0é\u200b"', "'", '\'"\\']; (1,); (); {1: 2, 1.0: 3}
table | tojson(indent=2) | length; s | tojson(true); {2: none, 1: 0.5} | tojson(sort_keys=true, separators=(',', ':'))
2 ** 70; -(2 ** 63); 2 ** 64 // -3; 2 ** 53 + 1 > 2.0 ** 53; 2 ** -1; -7 // 2; -7.5 // 2; 1 // 0.1; true + 1; 1 < 2 <= 2
missing; missing | length; missing is sequence; missing | default(none); table.get('c', missing) is defined; none.a
dict(table, c=1, b=2); dict([('a', 1)], **{'b': 2}); range(*[9, 0, -4]) | list; dict.fromkeys(range(40), 1)[33]
['b', 'A', 'a'] | sort; ['b', 'A', 'a'] | unique | list; ['b', 'A'] | max(true); table | dictsort(reverse=true)
[{'a': 'x', 'b': 2}, {'a': 'X', 'b': 1}] | groupby('a') | map(attribute='list.1.b') | list; [[2, 1]] | sum(0)
'<' + s | safe | replace('a', 'b'); '<' + s | safe | upper; ('<' | safe | list)[0] + '>'
[{1: 'x'}] | join(attribute='1')
'<%5s%r%d' | safe % ('<', '<', 1) + '>'; ('<{}{:3}{}' | safe).format('<', '<', '<' | safe) + '>'; '<' | safe * 2 + '>'
('<' | safe).join(['>', '>' | safe]); '-'.join(['<' | safe]) + '>'; ['<'] | join('<' | safe) + '>'
(s | safe).replace('a', '<'); '%s' | e | format('<'); '<' | safe | center(3) + '>'; ('<' | safe).ljust(2) + '>'
1e30 | int; -1e40 | int; '123456e78' | int(-1) > 0; ('-' ~ '12' * 30) | int; ('9' * 50) | int > 1; '-' | int
'a\n\nb\n' | indent(2); 'a\r\n\nb' | indent('> ', blank=true); '' | indent(2, true); '%(a)s' | format(a=1)
'\U0001F600\a\v\/\\U0001F600\x41\u00e9'
"""


def render(model, source, row=None, **options):
    Path("t.jinja").write_text(source)
    return rows(tokenmill.tokenize([row or chat("")], model, chat_template="t.jinja", with_text=True, **options))[0]


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=lambda line: line[:20])
def test_expressions_give_what_they_give_in_jinja2(model, line):
    source = "".join(f"{{{{ {expression} }}}}\n" for expression in line.split("; ")) + "{{ messages[0].content }}"
    expected = _compile_jinja_template(source).render(messages=chat("")["messages"], **VALUES)
    assert render(model, source, template_arg=VALUES, train_on="all")["text"].split("\n") == expected.split("\n")


STATEMENTS = {
    "a pass sets its own variables": "{% set a = 1 %}{% for n in [1, 2] %}{{ a }}{% set a = a + n %}{{ a }}{% endfor %}"
    "{{ a }}",
    "a branch may not set it": "{% set a = 0 %}{% for n in [1, 2] %}{% if n == 1 %}{% set a = 5 %}{% endif %}{{ a }}"
    "{% endfor %}",
    "a loop's item is its own": "{% set n = 9 %}{% for n in [1] %}{% for n in [n + 1] %}{{ n }}{% endfor %}{{ n }}"
    "{% endfor %}{{ n }}",
    "blocks are scopes": "{% set a = 1 %}{% set b | upper %}{% set a = 'x' %}{{ a }}{% endset %}{{ a }}{{ b }}"
    "{% filter lower | trim %} {% set a = 'Y' %}{{ a }} {% endfilter %}{% with a = 3, c = a %}{{ a }}{{ c }}"
    "{% endwith %}{{ a }}",
    "loop": "{% for a, (b, c) in [(1, 'xy'), (1, [3, 4]), (2, 'pq')] %}{{ a }}{{ b }}{{ c }}{{ loop.index }}"
    "{{ loop.revindex0 }}"
    "{{ loop.first }}{{ loop.last }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('u', 'v') }}"
    "{{ loop.changed(a) }}{% endfor %}",
    "a filter sees earlier passes": "{% set own = namespace(done=false) %}{% for n in range(5) if not own.done %}"
    "{{ loop.index }}{{ loop.cycle('a', 'b') }}{% set own.done = n == 2 %}{% endfor %}",
    "a filter and loop.last": "{% for n in range(6) if n is even %}{{ n }}{{ loop.length }}{{ ',' if not loop.last }}"
    "{% endfor %}",
    "else": "{% for n in [1] if n > 1 %}a{% else %}b{% endfor %}{% for n in missing %}c{% else %}d{% endfor %}",
    "break and continue": "{% for n in range(9, 0, -2) %}{% if n == 7 %}{% continue %}{% elif n == 3 %}{% break %}"
    "{% endif %}{{ n }}{% endfor %}",
    "an outer loop": "{% for a in 'xé' %}{% set outer = loop %}{% for b in {'k': 1} %}{{ outer.index }}{{ b }}{{ a }}"
    "{% endfor %}{% endfor %}",
    "recursive": "{% set mark = '-' %}{% for n in [1, [2, [3]], 4] recursive %}{% if n is iterable %}"
    "({{ loop(n) | upper }})"
    "{% else %}x{{ mark }}{{ n }}@{{ loop.depth }}{% endif %}{% endfor %}",
    "macros see later variables": "{% macro a() %}{{ b() }}{{ late }}{% endmacro %}{% macro b() %}b{% endmacro %}"
    "{% set late = 1 %}{{ a() }}",
    "a default reads a later argument": "{% macro m(a=b, b=2) %}{{ a }}{% endmacro %}{{ m(b=5) }}",
    "a dict's macro": "{% macro m(a) %}{{ a }}{% endmacro %}{{ {'title': m}.title('k') }}",
    "a block's filter": "{% set b = 'x' %}{% filter replace('a', b) %}{% set b = 'z' %}a{% endfilter %}{{ b }}",
    "else after no whole pass": "{% for n in [1] %}{% break %}{% else %}a{% endfor %}",
    "parameters": "{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ varargs }}{{ kwargs }}{% endmacro %}"
    "{{ m(1) }}{{ m(1, 2, 3, 4) }}{{ m(c=1, z=2) }}",
    "nested macros": "{% macro outer(n) %}{% macro inner() %}{{ n }}{{ later }}{% endmacro %}{% set later = n * 2 %}"
    "{{ inner() }}{{ outer(n - 1) if n }}{{ inner() }}{% endmacro %}{{ outer(2) }}",
    "call": "{% macro each(all) %}{% for n in all %}[{{ caller(n) }}]{% endfor %}{% endmacro %}"
    "{% for k in 'ab' %}{% call(n) each([1, 2]) %}{{ k }}{{ n }}{{ loop.index }}{% endcall %}{% endfor %}",
    "deep calls": "{% macro down(n) %}{% if n %}{% for one in [n] %}{{ down(n - 1) }}{% endfor %}{% endif %}"
    ".{% endmacro %}{{ down(128) }}",
    "namespaces": "{% macro add(own) %}{% set own.n = own.n + 1 %}{% endmacro %}{% set a = namespace({'n': 5}, n=0) %}"
    "{% set a.own, a.add = a, add %}{{ add(a.own) }}{{ a.add(a) }}{{ a.n }}{{ a['n'] }}{{ a.other }}",
    "cycler and joiner": "{% set c, j = cycler(1, 2), joiner('|') %}{% for n in range(3) %}{{ j() }}{{ c.next() }}"
    "{{ c.current }}{% endfor %}",
    "a sum is text so far": "{% macro m() %}x{{ 'y' + 'z' }}{% endmacro %}"
    "{{ 'a' + m() + ('b' ~ m() | upper) + '<' | safe + '>' }}",
    "a macro's name": "{% macro m() %}{% endmacro %}{{ m.name }}{% for n in [1] %}{{ loop is iterable }}{% endfor %}",
    "autoescape by a variable": "{% for flag in [true, false] %}{% autoescape flag %}{{ '<' ~ flag }}"
    "{% autoescape false %}{{ '<' }}{% endautoescape %}{% endautoescape %}{% endfor %}{{ '<' }}",
    "autoescape and macros": "{% macro raw(a) %}<{{ a }}{{ caller() if caller }}{% endmacro %}{% autoescape true %}"
    "{% macro own(a) %}<{{ a }}{% endmacro %}{{ raw('>') }}{{ own('>') + '&' }}"
    "{% call raw('>') %}<{{ '>' }}{% endcall %}"
    "{% set j = joiner('<') %}{{ j() }}{{ j() }}{% for n in [['<']] recursive %}>{{ loop(n) if n != '<' else n }}"
    "{% endfor %}{% endautoescape %}",
    "autoescape and blocks": "{% autoescape true %}{% set a %}<{{ '>' }}{% endset %}{{ a }}"
    "{% set b | upper %}<{% endset %}{{ b }}{% filter replace('a', '<') %}<a{% endfilter %}{% endautoescape %}",
    "what is not reached": "{% if false %}{{ 1 | unknown }}{{ 1 is unknown }}{% include 'other' %}{% endif %}a",
    "whitespace": "a\r\n  {% if true %}\r\n b {%+ endif %} \n{#- c #}\n{% raw %}{% generation %}{% endraw %}"
    "{{ '{% generation %}' }}",
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_statements_do_what_they_do_in_jinja2(model, name):
    source = STATEMENTS[name] + "{{ messages[0].content }}"
    assert render(model, source, train_on="all")["text"] == _compile_jinja_template(source).render(**chat(""))


LEAVES = "s; items; table; n; small; none; true; missing; 0; 1; 2; -1; -3; 2.5; ''; 'a'; 'é b'; [3, 1]; ['b', 'A']"
FORMS = """
_ + _; _ - _; _ * _; _ / _; _ // _; _ ~ _; -_; not _; _ and _; _ or _; _ if _ else _; [_, _]; (_, _); {'a': _, 'b': _}
_ == _; _ != _; _ < _; _ >= _; _ in _; _ not in ['a', 'b']; _ == 'a'; _[_]; _.a; _['b']; _[_:]; _[:_]; _[_:_:_]; _[::-1]
_ is string; _ is mapping; _ is iterable; _ is number; _ is integer; _ is none; _ is defined; _ is true; _ is lower
_ | length; _ | string; _ | trim; _ | upper; _ | default(_); _ | default(_, true)
_ | tojson; _ | int; _ | abs; _ | list
_ | first; _ | last; _ | join(_); _ | replace(_, _); _ | sort; _ | min; _ | sum; _ | unique | list; _ | dictsort
_ | map('string') | list; _ | select | list; _ | reject('eq', _) | list; _ | batch(2, _) | list; _ | items | list
_.get('a'); _.get(_, _); _.split(_); _.rsplit(_, _); _.strip(_); _.startswith(_); _.find(_, _); _.count(_); _.index(_)
"""


def random_expression(rng, depth, leaves=LEAVES, forms=FORMS):
    if depth == 0:
        # The condition keeps Jinja2 from working out constants ahead, which it does by looser rules.
        return f"({rng.choice(leaves.split('; '))} if n)"
    first, *rest = rng.choice(forms.strip().replace("\n", "; ").split("; ")).split("_")
    filled = (random_expression(rng, rng.randrange(depth), leaves, forms) + piece for piece in rest)
    return "(" + first + "".join(filled) + ")"


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_give_what_they_give_in_jinja2(model, seed):
    rng, expected = random.Random(seed), {}
    while len(expected) < 400:
        source = f"{{{{ [{random_expression(rng, 3)}] }}}}"
        try:
            text = _compile_jinja_template(source).render(**VALUES)
        except Exception:
            continue
        expected[source] = text
    found = render(model, "\n".join(expected) + "{{ messages[0].content }}", template_arg=VALUES, train_on="all")[
        "text"
    ]
    assert dict(zip(expected, found.split("\n"), strict=True)) == expected


MARKUP_FORMS = """
_ + _; _ ~ _; _ * 2; _ % _; _[1:]; _[::-1]; _[0]; _ if _ else _; _ | safe; _ | e; _ | forceescape; _ | string; _ | trim
_ | upper; _ | title; _ | capitalize; _ | replace(_, _); [_, _] | join; [_, _] | join(_); _ | format(_); _ | center(9)
_ | reverse; _ | indent(2, true); _ | truncate(5, true, _, 0); _ | tojson; _ | first; _ | last; _ | default(_)
_.join([_, _]); _.format(_); _.replace(_, _); _.split(_)[0]; _.rsplit(_)[0]; _.partition(_)[0]; _.splitlines()[0]
_.strip(_); _.title(); _.lower(); _.swapcase(); _.capitalize(); _.zfill(9); _.rjust(9); _.expandtabs(); _.casefold()
"""


@pytest.mark.parametrize("autoescape", ["true", "false"])
def test_random_uses_of_markup_give_what_they_give_in_jinja2(model, autoescape):
    leaves = "'<'; '<' | safe; '%s>'; '%s>' | safe; '{}&'; '{}&' | safe; '<a> <b> c'; '<a> <b> c' | safe"
    rng, expected = random.Random(0), {}
    while len(expected) < 1000:
        expression = random_expression(rng, 2, leaves, MARKUP_FORMS)
        source = f"{{% autoescape {autoescape} %}}{{{{ {expression} + '>' }}}}{{% endautoescape %}};"
        with contextlib.suppress(Exception):
            expected[source] = _compile_jinja_template(source).render(**VALUES)
    found = render(model, "\n".join(expected) + "{{ messages[0].content }}", template_arg=VALUES, train_on="all")
    assert dict(zip(expected, found["text"].split("\n"), strict=True)) == expected


FORMATTED = [
    0,
    7,
    -1234567,
    2**70,
    True,
    0.0,
    -0.0,
    0.5,
    2.675,
    -99999.96,
    1e-07,
    1e16,
    1e300,
    "",
    "日本語",
    [1e-07],
    None,
]
FORMATTED = [*map(repr, FORMATTED), "1e300 * 1e300 * n"]
PERCENT_PARTS = [
    "%",
    ["", "-", "+", " ", "0", "#", "-0", "+#0"],
    ["", "1", "12"],
    ["", ".", ".1", ".5"],
    "sdrxXoeEfgGc",
]
BRACE_PARTS = [["{", "{", "{0!r"], ":", ["", "", "<", "é^", "*>", "=", "0="], ["", "", "+", " ", "-"], ["", "", "#"]]
BRACE_PARTS += [
    ["", "0"],
    ["", "1", "12"],
    ["", "", ",", "_"],
    ["", "", ".0", ".2", ".5"],
    ["", "", *"sdbxoeFgGn%"],
    "}",
]


@pytest.mark.parametrize(("parts", "use"), [(PERCENT_PARTS, "'<{}>' % ({},)"), (BRACE_PARTS, "'<{}>'.format({})")])
def test_random_formats_give_what_they_give_in_jinja2(model, parts, use):
    rng, expected = random.Random(0), {}
    while len(expected) < 1000:
        source = "{{ " + use.format("".join(map(rng.choice, parts)), rng.choice(FORMATTED)) + " }}"
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            expected[source] = _compile_jinja_template(source.replace("1e300 * 1e300", "inf")).render(
                inf=math.inf, n=-7
            )
    found = render(model, "\n".join(expected) + "{{ messages[0].content }}", template_arg=VALUES, train_on="all")
    assert dict(zip(expected, found["text"].split("\n"), strict=True)) == expected


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("{{ '%s %s' % 1 }}", "the format has more fields than values"),
        ("{{ '%s' % (1, 2) }}", "the format has fewer fields than values"),
        ("{{ '%d' % 'a' }}", "the format `d` cannot write this string"),
        ("{{ '5%' % 1 }}", "the format ends within a field"),
        ("{{ '{a}'.format(1) }}", "the format has no value for its field `a`"),
        ("{{ '{'.format() }}", "that belongs to no field"),
        ("{{ missing.a }}", "`a` is looked up in a value that is undefined"),
        ("{{ 'a' + 1 }}", r"`\+` cannot take string and number"),
        ("{{ none < 1 }}", "there is no order between none and number"),
        ("{{ 0 ** -1 }}", "a number is divided by zero"),
        ("{{ 1 // 0 }}", "a number is divided by zero"),
        ("{{ [1].append(2) }}", "list has no method `append`"),
        ("{{ 'a' | trim(side=1) }}", "the argument `side` is unknown"),
        ("{% if true %}{{ 1 | unknown }}{% endif %}", "the filter `unknown` is unknown"),
        ("{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "there are too many arguments"),
        ("{% set a, b = [1] %}", "expected 2 values to unpack, and found 1"),
        ("{% set messages.a = 1 %}", "expected a namespace, and found list"),
        ("{{ range(100001) }}", "a range is over the limit"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "its macros' calls are over the limit"),
    ],
)
def test_what_jinja2_refuses_is_refused_with_its_line(model, code, message):
    source = "{% if true %}\n" + code + "{% endif %}"
    with pytest.raises(Exception):  # noqa: B017
        _compile_jinja_template(source).render(**chat(""))
    with pytest.raises(tokenmill.Error, match=message + r".* \(its line 2\)"):
        render(model, source)


def test_an_answer_that_the_template_escapes_is_learned(model):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    row = render(model, "{% autoescape true %}" + turns + prompt + "{% endautoescape %}", chat("a < b", "b > a"))
    learned = [label for label in row["labels"] if label != -100]
    assert transformers.AutoTokenizer.from_pretrained(model).decode(learned) == "b &gt; a<|im_end|>"


def grown(start, step, end="", passes=60):
    growing = f"{{% for n in range({passes}) %}}{{% set own.a = {step} %}}{{% endfor %}}"
    return f"{{% set own = namespace(a={start}) %}}{growing}{end}"


@pytest.mark.parametrize(
    "source",
    [
        grown("[1]", "[own.a, own.a]", "{{ own.a }}"),
        grown("[1]", "[own.a, own.a]", "{{ own.a | tojson }}"),
        grown("[1]", "[own.a, own.a]", "{{ own.a == own.a }}"),
        grown("[1]", "[own.a, own.a]", "{{ own.a | sort | length }}"),
        grown("[1]", "[own.a, own.a]", "{{ {own.a: 1} | length }}"),
        grown("[1]", "[own.a, own.a]", "{{ '%s' % own.a }}"),
        grown("1", "[own.a]", passes=99999),
        grown("1", "cycler(own.a)", passes=99999),
        "{{ ('a' * 99999).replace('', 'b' * 99999) }}",
        "{{ range(99999) | join('b' * 999999) }}",
        "{{ [1] * 2 ** 40 }}",
        "{{ 'a'.center(2 ** 40) }}",
        "{{ [1] | batch(2 ** 40, 0) }}",
        "{{ ('a\\n' * 99999) | indent(999999) }}",
        "{{ range(99999) | list | tojson(indent='a' * 999999) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '{:09999999999,}'.format(1) }}",
        "{{ '{:.70000e}'.format(1.5) }}",
        "{{ ('{0:999999}' * 9999).format('a') }}",
        "{{ ('{0}' * 9999).format('a' * 999999) }}",
        "{{ 'a' | map(*['map'] * 99999) | list }}",
        "{{ 1" + " - 1" * 300 + " }}",
        "{{ " + "not " * 99999 + "1 }}",
        "{% if 0 %}" + "{% elif 0 %}" * 99999 + "{% endif %}",
    ],
    ids=lambda source: source[-40:],
)
def test_a_value_that_would_take_all_memory_time_or_stack_is_refused(model, source):
    with pytest.raises(tokenmill.Error, match="over the limit"):
        render(model, source)


def test_a_long_chain_of_namespaces_is_dropped_link_by_link(model):
    source = grown("1", "namespace(a=own.a)", "{{ messages[0].content }}", passes=99999)
    assert render(model, source, chat("a"), train_on="all")["text"] == "a"


def test_a_list_that_grows_is_a_list(model):
    growing = "{%- for n in range(40) -%}{%- set own.all = own.all[:-1] + [n, own.all[-1] == n - 1] -%}{%- endfor %}"
    source = (
        "{% set own = namespace(all=[0]) %}"
        + growing
        + "{% set a, b = 1, own.all + [2] %}{{ b }} {{ own.all is sequence }}"
    )
    source += "{% set c | replace('a', ([1] + [2]) | join('=')) %}a{% endset %}{{ c }}{{ messages[0].content }}"
    expected = _compile_jinja_template(source).render(**chat(""))
    assert render(model, source, train_on="all")["text"] == expected


BLOCK = "{% generation %} {{ m.content }}!\n{% endgeneration %}"
TURN = "{{ m.content }}! says {{ m.role }}:{% if m.role == 'assistant' %}" + BLOCK + "{% endif %}"
CAPTURES = {
    "macro": "{% macro turn(m) %}TURN{% endmacro %}{% for m in messages %}{{ turn(m) }}{% endfor %}",
    "set": "{% for m in messages %}{% set turn %}TURN{% endset %}{{ turn | trim }}{% endfor %}",
    "filter": "{% filter replace('says', 'writes') %}{% for m in messages %}TURN{% endfor %}{% endfilter %}",
    "unused": "{% for m in messages %}{% set unused %}TURN{% endset %}TURN{% endfor %}",
}


@pytest.mark.parametrize("name", CAPTURES)
def test_generation_blocks_are_found_wherever_they_are_captured(llama2, name):
    """transformers misplaces such blocks, so the labels are held to the words of the blocks."""
    source, row = CAPTURES[name].replace("TURN", TURN), chat("a", "a", "b", "c")
    found = render(llama2, source, row)
    assert found["text"] == _compile_jinja_template(source).render(**row)
    tokens = transformers.TokenizersBackend.from_pretrained(llama2).convert_ids_to_tokens(found["input_ids"])
    tokens = [token.replace("<0x21>", "!") for token in tokens]
    shown = "".join(
        token.upper() if label >= 0 else token for token, label in zip(tokens, found["labels"], strict=True)
    )
    assert [piece[:3] for piece in shown.split("assistant:")[1:]] == ["▁A!", "▁C!"]
    assert sum(shown.count(word) for word in ("A!", "B!", "C!")) == 2


def test_a_block_that_the_template_alters_is_not_lost_in_silence(model):
    source = "{% for m in messages %}{% set turn %}" + BLOCK + "{% endset %}{{ turn[2:] }}{{ m.content }}{% endfor %}"
    with pytest.raises(tokenmill.Error, match="alters its"):
        render(model, source, chat("abc", "def"))
