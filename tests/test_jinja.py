"""What a template may use of Jinja2 and Python, against Jinja2 as transformers sets it up."""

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
"""


def render(model, source, row=None, **options):
    Path("t.jinja").write_text(source)
    return rows(tokenmill.tokenize([row or chat("")], model, chat_template="t.jinja", with_text=True, **options))[0]


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=lambda line: line[:20])
def test_expressions_give_what_they_give_in_jinja2(model, line):
    source = "".join(f"{{{{ {expression} }}}}\n" for expression in line.split("; ")) + "{{ messages[0].content }}"
    expected = _compile_jinja_template(source).render(messages=chat("")["messages"], **VALUES)
    assert render(model, source, template_arg=VALUES, train_on="all")["text"].split("\n") == expected.split("\n")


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
