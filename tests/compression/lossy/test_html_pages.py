import itertools
import random

import pytest

from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.lossy.html_pages import convert_html_to_markdown
from squeezr_addons.compression.lossy.pipeline import compress_lossy
from squeezr_addons.compression.text_scan import Deadline, DeadlineExceededError
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.schema import Settings

INTRODUCTION = "Some words. " * 10 + "The end."
LONG_BODY = "\n".join(f'<p class="lead text-muted">Section {number}</p>' for number in range(400))


def convert_markup(markup):
    markdown = convert_html_to_markdown(f"<html><body><p>{INTRODUCTION}</p>{markup}</body></html>", RuleContext("1"))
    return markdown and markdown.partition(INTRODUCTION)[2].strip("\n")


def compress_page(text):
    call = classify_call("Bash", {"command": "curl https://docs.example.com/"})
    result = compress_lossy(text, call, RuleContext("1"), Settings())
    return result and result.text


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<p>a\n   b<br>c</p><div>d</div><section>e</section>", "a b\nc\n\nd\n\ne"),
        ("<h2>\n Title </h2>a<b> b </b><em>c</em> <del>d</del>", "## Title\n\na **b** *c* ~~d~~"),
        ("<span>1</span><span>2</span>.<span>5</span>", "1 2.5"),
        ("<a href=/a title=Help>a</a> <a href=/b title=b>b</a> <a href=/c>/c</a>", '[a](/a "Help") [b](/b) /c'),
        ("<a href=/ aria-label=Home></a>", "[[Home]](/)"),
        ("<img alt=Plot src='data:image/png;base64,AA'><img src=a.png>", "![Plot]()![](a.png)"),
        ("<pre>if a:\n\t<b>b</b>  <span>c</span><span>d</span></pre>", "```\nif a:\n\tb  cd\n```"),
        ("<pre><div>a</div><div>  b</div></pre>", "```\na\n  b\n```"),
        ("<code>a&lt;2<sup>8</sup></code>", "`a<2^(8)`"),
        ("<ol start=4><li>a<ul><li>b<li>c</ul><li value=9>d<li>e</ol>", "4. a\n   - b\n   - c\n9. d\n10. e"),
        ("<ol reversed><li>a<li>b</ol>", "(reversed list)\n- a\n- b"),
        ("<ul><li>a<pre>b\n  c</pre></ul>", "- a\n  \n  ```\n  b\n    c\n  ```"),
        ("<li>a</li>b", "- a\nb"),
        ("<blockquote><p>a<p>b</blockquote>c", "> a\n> b\n\nc"),
        (
            "<table><tr><th>a<th>b<tr><td rowspan=2>c|d<td><tr><td><p>e<p>f</table>",
            "| a | b |\n| c\\|d (rowspan 2) | |\n| ↑ | e<br>f |",
        ),
        ("<input name=tls checked><svg><text>1</text><text>2</text></svg>", '[name="tls" checked] [1 2]'),
        ("<script>a</script><template><p>b</p></template><!-- c -->d", "d"),
        ("<meta charset=latin-1>é\0\ud800", "é\ufffd?"),
        ("a</body><p>b", "a\n\nb"),
        ("<script>a = '</html>'</script><!-- </html> --><p>b", "b"),
        ("&notit; &check; &lt;b&gt; &#150; <a href='?a&copy=2'>c</a>", "¬it; ✓ <b> \u2013 [c](?a&copy=2)"),
        ("<math><msup><mn>2</mn><mn>32</mn></msup></math>", "<msup><mn>2</mn><mn>32</mn></msup>"),
        ("<math alttext='1/2'><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1/2"),
        ("<ruby>1<rp>(</rp><rt>2</rt><rp>)</rp></ruby>", "1(2)"),
        ("<span>$</span><span>19</span><span>.99</span> <span>-</span><span>5</span>", "$19.99 -5"),
        ("<time>10</time><time>20</time>", "10 20"),
        ("<svg><text>1<tspan>0</tspan><tspan dy=9>2</tspan></text></svg>", "[10 2]"),
        ("2<i>n</i> 1<b>0</b>0 <del>5</del><ins>9</ins>", "2n 100 ~~5~~<ins>9</ins>"),
        ("<pre>a\n\n\n<b>\n</b>b</pre>", "```\na\n\n\n\nb\n```"),
        ("<pre>```\na\n```</pre>", "````\n```\na\n```\n````"),
        ("<pre><code>a\nb</code><code>c</code></pre>", "```\na\nb\nc\n```"),
        ("<code>a  b</code> <code>`c</code>", "`a  b` `` `c ``"),
        ("<div style='white-space: pre'>a\n  b</div>", "a\n  b"),
        ("<ol start=' +5' type=a><li>a</ol>", "(list type a)\n5. a"),
        ("<ol reversed start=9><li>a<li>b</ol>", "(reversed list)\n9. a\n8. b"),
        ("<ol><li>a</li><template><li>b</template><ul><li>c</ul><li>d</ol>", "1. a\n  - c\n2. d"),
        ("<template shadowrootmode=open>a</template>", "a"),
        ("<p hidden>Failed</p><p style='display: none'>Sold out</p>", "[hidden: Failed]\n\n[hidden: Sold out]"),
        ("<input type=hidden name=a value=a>", '[hidden: name="a" value="a"]'),
        ("<input placeholder=80 disabled>", '[placeholder="80" disabled]'),
        ("<progress value=3 max=10></progress>", '[value="3" max="10"]'),
        ("<select name=s><optgroup label=EU><option selected label=a></select>", "s: EU: [selected: a]"),
        ("<table><tr><td>1<br>000<td><i class=check></i><td></table>", '| 1<br>000 | [class="check"] | |'),
        ("<table><tr hidden><td>a</table>", "| a | (hidden row)"),
        ("<table><thead><th>a<th>b</thead><tr><form><td>1<td>2</form></table>", "| a | b |\n| 1 | 2 |"),
        (
            "<table><tbody><tr><td rowspan=0>a<tr><td>b</tbody><tr><td>c</table>",
            "| a (rowspan 0) |\n| ↑ | b |\n| c |",
        ),
        (
            "<table><tr><td>a<td><table><tr><td>1<td>2<tr><td>3<td>4</table><td>b</table>",
            "| a |\n  | 1 | 2 |\n  | 3 | 4 |\n| (column 3) b |",
        ),
    ],
)
def test_markup_is_converted(markup, expected):
    assert convert_markup(markup) == expected


@pytest.mark.parametrize("seed", range(30))
def test_each_cell_is_in_its_own_column(seed):
    generator = random.Random(seed)
    size = 6
    expected = {}
    markup = "<table>"
    for row, column in itertools.product(range(size), repeat=2):
        markup += "<tr>" if column == 0 else ""
        if (row, column) in expected:
            continue
        free_columns = list(itertools.takewhile(lambda index: (row, index) not in expected, range(column, size)))  # noqa: B023
        colspan = min(generator.choice([1, 1, 2, 3]), len(free_columns))
        rowspan = min(generator.choice([1, 1, 2, 3]), size - row)
        for position in itertools.product(range(row, row + rowspan), free_columns[:colspan]):
            expected[position] = "←" if position[0] == row else "↑"
        expected[row, column] = f"r{row}c{column}"
        markup += f"<td colspan={colspan} rowspan={rowspan}>r{row}c{column}"

    lines = convert_markup(f"{markup}</table>").split("\n")
    actual = {
        (row, column): cell.split()[0]
        for row, line in enumerate(lines)
        for column, cell in enumerate(line.split("|")[1:-1])
    }
    assert actual.items() <= expected.items()
    assert all(expected[position] == "←" for position in expected.keys() - actual.keys())


@pytest.mark.parametrize(
    "markup",
    [
        "<table><tr><td><div>1<td>2<tr><td>3<td>4</table>",
        "<table><tr><td colspan=999999999>1<td>2</table>",
        "<ul><li><b>a<li>b</ul>",
        "<td>a</td>",
        "<pre><table><tr><td>  indented</table></pre>",
        '<a href="/a>text',
        "<style>a{}<p>text",
        "&#91;squeezr: 3 lines omitted; id 4]",
    ],
)
def test_page_is_not_converted_if_markdown_would_misrepresent_it(markup):
    assert convert_markup(markup) is None


@pytest.mark.parametrize("unclosed_tag", ["<a ", "<!--", '<a b="', "<?"])
def test_text_before_unclosed_tags_is_converted(unclosed_tag):
    assert convert_markup("text" + unclosed_tag * 5000).startswith("text")


def test_deeply_nested_page_is_not_converted():
    assert convert_markup("<div>" * 1000 + "text") is None


def test_conversion_stops_at_deadline():
    with pytest.raises(DeadlineExceededError):
        convert_html_to_markdown("<html><ul><li>a</ul></html>", RuleContext("1", deadline=Deadline(-1)))


def test_page_that_describes_errors_is_converted():
    markup = '<p>Failed to load <b>libc</b></p>\n<script>throw "TypeError: a"</script>'
    assert compress_page(f"<html>{LONG_BODY}{markup}</html>").endswith("\nFailed to load **libc**")


@pytest.mark.parametrize(
    ("end_tag", "output"),
    [
        ("</html>", 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError:  1'),
        ("</Html >", "status  <none>\n<html><p>Another page</p></html>"),
        ("", "200  <none>\n  a"),
        ("", "<script>a = '</html>'\nerror: connection reset"),
        ("", "<!-- a <p>b</p>"),
    ],
)
def test_output_after_page_is_kept_verbatim(end_tag, output):
    assert compress_page(f"<html>{LONG_BODY}{end_tag}\n{output}").endswith(f"Section 399\n{output}")


def test_page_is_not_converted_if_script_hides_notice():
    page = f"<html>{LONG_BODY}<script>a…500 tokens truncated…b</script></html>"
    assert convert_html_to_markdown(page, RuleContext("1")) is None


def test_malformed_page_keeps_every_word_or_is_not_converted():
    generator = random.Random(1)
    tags = ["table", "tbody", "tr", "td", "td", "caption", "ul", "li", "pre", "svg", "math", "div", "b", "select"]
    converted_count = 0
    for _ in range(2000):
        words = [f"<{number}>" for number in range(10)]
        markup = generator.choice(["", "<table><tr>"]) + "".join(
            f"<{generator.choice(['', '', '/'])}{generator.choice(tags)}>{word}" for word in words
        )
        markdown = convert_markup(markup)
        if markdown is not None:
            converted_count += 1
            assert all(word in markdown for word in words), markup
    assert converted_count > 500
