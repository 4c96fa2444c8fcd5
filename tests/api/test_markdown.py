"""The tree that the page draws an answer from. `tests/ui` has it drawn, and streamed."""

import pytest

from mlxserve.api.markdown.tree import blocks

LEFT_OUT = {"dir", "title", "target", "rel"}


def markup(node):
    """A tree as HTML, but with its text unescaped."""
    if isinstance(node, str):
        return node
    tag, attributes, *children = node
    shown = "".join(f" {name}={attributes[name]}" for name in attributes if name not in LEFT_OUT)
    return f"<{tag}{shown}>{''.join(map(markup, children))}</{tag}>".replace("</br>", "")


def drawn(text):
    return "".join(markup(block.node) for block in blocks(text))


MARKDOWN = {
    "**a *b* c** ~~d~~": "<p><strong>a <em>b</em> c</strong> <s>d</s></p>",
    "`*a*` \\*b\\* &copy; &#35;": "<p><code>*a*</code> *b* © #</p>",
    "**注意。**这是": "<p><strong>注意。</strong>这是</p>",
    "Title\n===\ntext\nmore<br>end": "<h1>Title</h1><p>text<br>more<br>end</p>",
    "3. a\n   - [x] b": (
        "<ol start=3><li><p>a</p><ul><li class=task>"
        "<input type=checkbox disabled=True checked=True></input><p>b</p></li></ul></li></ol>"
    ),
    "> a\nc\n> > b": "<blockquote><p>a<br>c</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n--|--:\n1 \\| 2 | 3": (
        "<div class=wide><table><thead><tr><th>a</th><th class=right>b</th></tr></thead>"
        "<tbody><tr><td>1 | 2</td><td class=right>3</td></tr></tbody></table></div>"
    ),
    "    *indented*": "<pre data-language=>*indented*\n</pre>",
    "````nonsense\n```\n# a": "<pre data-language=nonsense>```\n# a</pre>",
    "```Python\n\nif x: # y": (
        "<pre data-language=Python>\n"
        "<span class=keyword>if</span> x: <span class=comment># y</span></pre>"
    ),
    "See https://a.invalid/a_(b).": (
        "<p>See <a href=https://a.invalid/a_(b)>https://a.invalid/a_(b)</a>.</p>"
    ),
    "[a][1] ![b][1]\n\n[1]: https://a.invalid": (
        "<p><a href=https://a.invalid>a</a> <a href=https://a.invalid>b</a></p>"
        "<p>[1]: <a href=https://a.invalid>https://a.invalid</a></p>"
    ),
    '[2]: https://a.invalid "A"': "<p>[2]: <a href=https://a.invalid>https://a.invalid</a> A</p>",
    "42.": "<p class=plain>42.</p>",
    "+\n\n#": "<p class=plain>+</p><p class=plain>#</p>",
    "100. a": "<ol start=100 class=long-numbers><li><p>a</p></li></ol>",
    "__Note__ **c**1": "<p><strong>Note</strong> <strong>c</strong>1</p>",
    "```\n|a|\n|-|\n|`b|c`|d|": "<pre data-language=>|a|\n|-|\n|`b|c`|d|</pre>",
    "\\[1\\] \\[not a link\\]": "<p>[1] [not a link]</p>",
}


@pytest.mark.parametrize("text", MARKDOWN)
def test_markdown(text):
    assert drawn(text) == MARKDOWN[text]


@pytest.mark.parametrize(
    "text",
    [
        "From $5 to $10, $5-$10, $5/$6 or $20k-$30k",
        "US$5 and CA$7",
        "It is $5 here and 10$ there",
        "5 $ and 10 $",
        "$ 5 or $ 6",
        "It costs $5, or 4 € ($).",
        "Rated $$ and $$$",
        "价格是$5，或者$10",  # noqa: RUF001
        "$HOME/$USER and ${A}:${B}",
        "snake_case_name, 2*3*4, main.py, **open",
        "[a](data:text/html,x) [b](JavaScript:x) [c](/models) <ftp://a.invalid>",
        "1969.",
        "1969. That was the year",
        "__init__.py, pkg/__main__.py, __FILE__ and a.__class__.__name__",
        "a**2 + b**2",
        r"$\frac{a}$ and $\left( x$",
    ],
)
def test_what_only_looks_like_markup_stays_text(text):
    assert drawn(text) == f"<p>{text}</p>"


def words(node):
    return node if isinstance(node, str) else "".join(map(words, node[2:]))


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| $|x|$ | b | c |", ["|x|", "b", "c"]),
        ("| `a | b` | \\(P(A|B)\\) | ``c || `d` `` |", ["a | b", "P(A|B)", "c || `d` "]),
        ("| $5 | $ | $ |", ["$5", "$", "$"]),
        ("| $ | $ | `a|b` |", ["$", "$", "a|b"]),
        ("| ` | b | ` |", ["`", "b", "`"]),
        ("a | b | c | d", ["a", "b", "c | d"]),
    ],
)
@pytest.mark.parametrize("quote", ["", "> "])
def test_a_pipe_in_a_cell_shifts_and_drops_nothing(row, cells, quote):
    lines = ["| $|a|$ | `b|` | c |", "|---|:-:|---|", row]
    (block,) = blocks("\n".join(quote + line for line in lines))
    _, _, head, body = block.node[2][2] if quote else block.node[2]
    assert list(map(words, head[2][2:])) == ["|a|", "b|", "c"]
    assert list(map(words, body[2][2:])) == cells


def test_matrices_that_never_close_stay_text():
    # In quadratic time, this would take many times the limit for a test.
    text = "$$" + r"\begin{pmatrix}" * 200_000 + "$$"
    assert words(blocks(text)[0].node) == text


FORMULAS = {
    "$x^2$": "<math display=inline><mrow><msup><mi>x</mi><mn>2</mn></msup></mrow></math>",
    "For $5, take $ x $.": "For $5, take <math display=inline><mrow><mi>x</mi></mrow></math>.",
    "设$x$为": "设<math",
    "the $n$th": "</math>th",
    r"\(a*b*c < d\)": "<mi>c</mi><mo><</mo>",
    "So:\n$$\na\n- b\n=\nc\n$$": "<p>So:</p><div class=wide><math display=block>",
    "1. So\n   \\[\n   \\frac12\n   \\]": "<mfrac><mn>1</mn><mn>2</mn></mfrac>",
    "\\begin{aligned}\na &= b \\\\[2pt]\n&= c\n\\end{aligned}": "<mi>c</mi></mtd></mtr></mtable>",
    r"$$a \\ b$$": "</mtr><mtr>",
    r"$50% + \text{5\% off}$": "<mi>%</mi><mo>+</mo><mtext>5%\xa0off</mtext>",
    r"$\mathbf{v1}$": "<mi>\U0001d42f</mi><mn>\U0001d7cf</mn>",
    r"$\mathbb{RN}$": "<mi>\u211d</mi><mi>\u2115</mi>",
    r"$\mathrm{d}x$": "<mi mathvariant=normal>d</mi><mi>x</mi>",
    r"$$\lim_{x} y$$": "<munder>",
    r"$\href{https://a.invalid}{x}\style{color:red}{y}$": (
        "<mrow><mrow><mi>x</mi></mrow></mrow><mrow><mi>y</mi></mrow>"
    ),
}


@pytest.mark.parametrize("text", FORMULAS)
def test_formulas(text):
    assert FORMULAS[text] in drawn(text)
