// The expected texts are what Jinja 3.1 gives, set up as transformers sets it up.
#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "support/errors.h"
#include "text/jinja/budget.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/jinja/strings.h"

namespace preftune::text::jinja {
namespace {

std::string render(const std::string& source) {
  reset_budget();
  int line = 1;
  return evaluate(parse(source, line), {}, line);
}

using Cases = std::initializer_list<std::pair<std::string, std::string>>;

void expect_texts(Cases cases) {
  for (const auto& [source, text] : cases) EXPECT_EQ(render(source), text) << source;
}

void expect_errors(Cases cases) {
  for (const auto& test : cases) {
    EXPECT_THAT([&] { render(test.first); }, RefusesWith(test.second)) << test.first.substr(0, 200);
  }
}

TEST(Jinja, TrimsWhitespaceAroundBlocks) {
  expect_texts({
      {"a\n  {% if true %}\n  b\n  {% endif %}\nc\n", "a\n  b\nc"},
      {"a  {% if true %} b{% endif %}  {{ 1 }}\n  {{ 2 }}\n\n", "a   b  1\n  2\n"},
      {"a \n {%- if true -%} \n b \n {{- 1 -}} \n {% endif %}", "ab1"},
      {"  {%+ if true +%}\nb{% endif %}", "  \nb"},
      {"  {# note #}\na {#- note -#} b\r\nc", "ab\nc"},
      {"{% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb", "\n{{ a }}{% if %}\nb"},
  });
}

TEST(Jinja, ReadsAndPrintsLiteralsAsPython) {
  expect_texts({
      {R"({{ 'a\n\x41\u00e9\101\d' "}}" }})", "a\nAéA\\d}}"},
      {"{{ 1_000 }} {{ 0x1f }} {{ 2.50 }} {{ 1e3 }} {{ 1e16 }} {{ 1e-5 }}", "1000 31 2.5 1000.0 1e+16 1e-05"},
      {"{{ [none, true, (1,), (), {'a': {'b': 2}}] }}", "[None, True, (1,), (), {'a': {'b': 2}}]"},
      {R"({{ ["it's", 'é\n', '\'"\u200b'] }})", R"(["it's", 'é\n', '\'"\u200b'])"},
  });
}

TEST(Jinja, OperatorsBindAndComputeAsInJinja) {
  expect_texts({
      {"{{ 1 + 2 * 3 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 4 / 2 }} {{ 2 ** 3 ** 2 }} {{ 7.5 // 2 }}", "7 -4 2 2.0 64 3.0"},
      {"{{ 'a' + ' b '|trim + 1 ~ 2 * 2 }} {{ -3|abs }} {{ 'ab' * 2 }} {{ [1] + [2] * 2 }}", "ab14 3 abab [1, 2, 2]"},
      {"{{ 1 < 2 < 2 }} {{ 1 == 1.0 }} {{ not 1 in [2] }} {{ 'b' not in 'abc' }}", "False True True False"},
      {"{{ '' or 'x' }} {{ 0 and missing.a }} {{ 1 if false else 2 if false else 3 }}{{ 4 if false }}", "x 0 3"},
      {"{{ '%s=%03d %.1f%%' % ('a', 7, 2) }} {{ '{} {n:>3} {{}}'.format(1, n='b') }}", "a=007 2.0% 1   b {}"},
      {"{{ '%c%3c%-2c|' % (233, 'a', 98) }}{{ '{:c}'.format(128512) }}", "é  ab |😀"},
      {"{{ '<' + '>'|safe }} {{ '<&'|e|e }}", "&lt;> &lt;&amp;"},
  });
}

TEST(Jinja, IndexesAndSlicesByCharacter) {
  expect_texts({
      {"{{ 'añb'[1] }} {{ 'añb'[::-1] }} {{ 'añb'|length }} {{ 'añb'.find('b') }}", "ñ bña 3 2"},
      {"{% set a = [0, 1, 2, 3] %}{{ a[1:] }}{{ a[:-9] }}{{ a[-1::-2] }}{{ a.1 }}{{ a[9] }}", "[1, 2, 3][][3, 1]1"},
      {"{% set d = {'items': 1} %}{{ d['items'] }} {{ d.items()|list }} {{ d.get('x') }}", "1 [('items', 1)] None"},
  });
}

TEST(Jinja, UndefinedValuesAreEmptyUntilUsed) {
  expect_texts({{"{{ x }}{{ x|length }}{{ x ~ 'a' }}{{ x|d('b') }}{{ none.a }}{% for i in x %}!{% endfor %}", "0ab"}});
  expect_errors({{"{{ x.a }}", "'x' is undefined"}, {"{{ 'a' + {}.role }}", "no 'role'"}});
}

TEST(Jinja, LoopsKnowTheirPlace) {
  expect_texts({
      {"{% for c in 'abc' if c != 'b' %}{{ loop.index }}{{ c }}{{ loop.last }}{% endfor %}", "1aFalse2cTrue"},
      {"{% for c in 'ab' %}{{ loop.previtem }}{{ loop.cycle(7, 8) }}{{ loop.nextitem }};{% endfor %}", "7b;a8;"},
      {"{% for k, (a, b) in {'k': [1, 2]}.items() %}{{ k }}{{ a + b }}{% endfor %}", "k3"},
      {"{% for i in [] %}a{% else %}b{% endfor %}{% for i in [1] %}c{% else %}d{% endfor %}", "bc"},
      {"{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}{% break %}{% endif %}{{ i }}{% endfor "
       "%}",
       "024"},
  });
}

TEST(Jinja, OnlyNamespacesCarryValuesOutOfAScope) {
  expect_texts({
      {"{% set a = 0 %}{% for i in [1, 2] %}{% set a = a + i %}{{ a }}{% endfor %}{{ a }}", "120"},
      {"{% set n = namespace(a=0) %}{% for i in [1, 2] %}{% set n.a = n.a + i %}{% endfor %}{{ n.a }}", "3"},
      {"{% if true %}{% set a = 1 %}{% endif %}{% with b = 2 %}{{ b }}{% endwith %}{{ a }}{{ b }}", "21"},
      {"{% set a | trim %} x {% endset %}{% filter upper %}{{ a }}y{% endfilter %}", "XY"},
      {"{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}", "1"},
  });
}

TEST(Jinja, MacrosTakeDefaultsAndRecurse) {
  expect_texts({
      {"{% macro f(a, b=a + 1) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{% set c = 0 %}{{ f(1) }} {{ f(b=5, a=4) }}",
       "120 450"},
      {"{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(3) }}", "3210"},
      {"{% macro f() %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(*[1, 2], **{'a': 3}) }}", "(1, 2){'a': 3}"},
      {"{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% call(a) f() %}{{ a }}{% endcall %}", "<1>"},
  });
}

TEST(Jinja, ToJsonKeepsOrderAndUnicode) {
  expect_texts({
      {R"({{ {'b': [1.0, none], 'a': 'é<"\n'}|tojson }})", R"({"b": [1.0, null], "a": "é<\"\n"})"},
      {"{{ {'a': [1], 'b': {}}|tojson(indent=1) }}", "{\n \"a\": [\n  1\n ],\n \"b\": {}\n}"},
      {"{{ {'b': 1, 'a': '😀'}|tojson(true, separators=(',', ':'), sort_keys=true) }}",
       R"({"a":"\ud83d\ude00","b":1})"},
  });
}

TEST(Jinja, FiltersAndTestsFollowJinja) {
  expect_texts({
      {"{{ [{'a': 1}, {'a': 2}, {}]|selectattr('a', 'defined')|map(attribute='a')|reject('eq', 1)|list }}", "[2]"},
      {"{{ 'true' if []|select else 'false' }} {{ ['a']|map('upper')|first }} {{ [1, 2]|reverse|join('-') }}",
       "true A 2-1"},
      {"{{ ['b', 'C', 'a', 'B']|unique|sort }} {{ {'b': 1, 'a': 2}|dictsort }}",
       "['a', 'b', 'C'] [('a', 2), ('b', 1)]"},
      {"{{ [2, 3, 1]|max }}{{ [2, 3, 1]|min }}{{ [2, 3]|sum }} {{ [1, 2, 3]|batch(2, 0)|list }}",
       "315 [[1, 2], [3, 0]]"},
      {"{{ '3.7'|int }} {{ 'x'|int(5) }} {{ '2'|float }} {{ 2.675|round(2) }}", "3 5 2.0 2.67"},
      {R"({{ 'a\n\nb'|indent(2) }} {{ "it's a-b"|title }} {{ 'aa bb cc dd'|truncate(8, leeway=0) }})",
       "a\n\n  b It's A-B aa..."},
      {"{{ {} is mapping }} {{ 'a' is sequence }} {{ 0 is false }} {{ 6 is not divisibleby 3 }}",
       "True True False False"},
  });
}

TEST(Jinja, StringMethodsFollowPython) {
  expect_texts({
      {"{{ ' a  b c '.split(none, 1) }} {{ 'a,b,'.split(',') }}", "['a', 'b c '] ['a', 'b', '']"},
      {R"({{ 'a→b→c'.rsplit('→', 1) }} {{ 'a\r\nb\n'.splitlines() }})", "['a→b', 'c'] ['a', 'b']"},
      {R"({{ '\u3000a\x1f'.strip() }}{{ 'éxbxé'.lstrip('xé') }} {{ 'ab'.endswith(('x', 'b')) }})", "abxé True"},
      {"{{ 'aaa'.replace('a', 'b', 2) }} {{ 'ab'.replace('', '-') }} {{ 'a=b'.partition('=') }}",
       "bba -a-b- ('a', '=', 'b')"},
  });
}

TEST(Jinja, RefusesBadSyntax) {
  expect_errors({
      {"{% if true %}", "endif"},
      {"{{ 1 + }}", "expected an expression"},
      {"{{ 'a }}", "not closed"},
      {"{# a", "not closed"},
      {"{% include 'a' %}", "'include'"},
      {"{% break %}", "outside a loop"},
      {"a\xff", "UTF-8"},
  });
}

TEST(Jinja, RefusesWhatPythonWouldRaise) {
  expect_errors({
      {"{{ 'a' + none }}", "str and NoneType"},
      {"{{ '%c' % 55296 }}", "55296 is not a character"},
      {"{{ 1 // 0 }}", "division by zero"},
      {"{% for a in none %}{% endfor %}", "loop over"},
      {"{% set a, b = [1] %}", "unpack"},
      {"{{ [].append(1) }}", "append"},
      {"{{ 1|shout }}", "'shout'"},
      {"{{ 1|tojson(width=2) }}", "'width'"},
  });
}

TEST(Jinja, DeepNestingIsAnError) {
  expect_errors({
      {"{{ " + repeat("(", 20000) + "1" + repeat(")", 20000) + " }}", "too deeply"},
      {"{{ " + repeat("not ", 20000) + "1 }}", "too deeply"},
      {"{{ 1" + repeat(" + 1", 20000) + " }}", "too deeply"},
      {repeat("{% if true %}", 20000), "too deeply"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"},
      {"{{ 'a'|map(*['map'] * 20000) }}", "too deeply"},
      {"{% set n = namespace(a=1) %}{% for i in range(999) %}{% set n.a = [n.a] %}{% endfor %}", "nested"},
  });
}

TEST(Jinja, RunawayWorkIsAnError) {
  expect_errors({
      {"{{ range(10 ** 12) }}", "at most 100000"},
      {"{{ 2 ** 64 }}", "64 bits"},
      {"{{ 'a' * 10 ** 12 }}", "too much"},
      {"{{ [1] * 10 ** 18 }}", "too much"},
      {"{{ [1]|tojson(indent=10 ** 12) }}", "too much"},
      {"{{ '%999999999d' % 1 }}", "too wide"},
      {"{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "too much"},
  });
}

TEST(Jinja, AHugeSourceIsAnError) {
  const std::string text(1 << 20, 'a');
  EXPECT_TRUE(render(text) == text);
  expect_errors({{text + "a", "the limit is 1048576"}});
}

// Each takes few steps, but a time that is the product of two lengths.
TEST(Jinja, LongNamesArgumentsAndFormatsCountAsWork) {
  const SmallerBudget budget(kBudget >> 6);
  const std::string name(100'000, 'a');
  expect_errors({
      {"{% for i in range(999) %}{% set " + name + " = 1 %}{% endfor %}", "too much"},
      {"{% macro f(" + name + ") %}{% endmacro %}{% for i in range(999) %}{{ f(1) }}{% endfor %}", "too much"},
      {"{{ ([[]] * 9999)|map('select', *range(9999)) }}", "too much"},
      {"{{ ('%' ~ '0' * 99999 ~ 'd') % 1 }}", "too much"},
  });
}

TEST(Jinja, LongChainsAndCyclesOfNamespacesAreFreed) {
  EXPECT_EQ(render("{% set n = namespace() %}{% set n.a = n %}{% for i in range(99999) %}"
                   "{% set n.a = namespace(a=n.a) %}{% endfor %}{{ n.a.a.a is defined }}"),
            "True");
}

}  // namespace
}  // namespace preftune::text::jinja
