"""Markdown as models write it, and what the page must make of it."""

MARKDOWN = {
    "**a *b* c** ~~d~~": "<p><strong>a <em>b</em> c</strong> <del>d</del></p>",
    "`*a*` \\*b\\*": "<p><code>*a*</code> *b*</p>",
    "snake_case_name, 2*3*4, **open": "<p>snake_case_name, 2*3*4, **open</p>",
    "### Title\ntext\nmore\n\n---": "<h3>Title</h3><p>text<br>more</p><hr>",
    "3. a\n  - b\n4. c": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| 1 \\| 2 | 3 |": (
        '<div class="wide"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td>1 | 2</td><td class="right">3</td></tr></tbody></table></div>'
    ),
    "````\n```\n# <i>": (
        '<div class="code"><pre><code><span>```\n# &lt;i&gt;</span></code></pre></div>'
    ),
    "See https://example.invalid/a_(b).": (
        '<p>See <a href="https://example.invalid/a_(b)">https://example.invalid/a_(b)</a>.</p>'
    ),
    "[a](data:text/html,x) [b](JavaScript:x) [c](/models)": (
        "<p>[a](data:text/html,x) [b](JavaScript:x) [c](/models)</p>"
    ),
    "From $5 to $10": "<p>From $5 to $10</p>",
    "$x^2$": '<p><math display="inline"><mrow><msup><mi>x</mi><mn>2</mn></msup></mrow></math></p>',
    "\\[\n\\frac12\n\\]": (
        '<div class="wide"><math display="block">'
        "<mrow><mfrac><mn>1</mn><mn>2</mn></mfrac></mrow></math></div>"
    ),
    "$\\href{x}{y}$": "<p>$\\href{x}{y}$</p>",
}
