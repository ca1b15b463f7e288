"""Small projects whose tests, builds and logs fail in known ways. Each function returns file contents by path."""

import json


def build_python_project(passing_count, failing_count):
    files = {"shop.py": "def price(n):\n    return n * 2\n", "conftest.py": ""}
    for start in range(0, passing_count, 10):
        tests = [f"def test_price_{n}():\n    assert price({n}) == {n * 2}\n" for n in range(start, passing_count)[:10]]
        files[f"tests/test_price_{start}.py"] = "\n\n".join(["from shop import price\n", *tests])
    tests = [f"def test_refund_{n}():\n    assert price({n}) == {9000 + n}\n" for n in range(failing_count)]
    return files | {"tests/test_refund.py": "\n\n".join(["from shop import price\n", *tests])}


def build_typed_python_project(passing_count, failing_count):
    lines = [f"def refund_{n}() -> int:\n    unused_{n} = 1\n    return '{9000 + n}'\n" for n in range(failing_count)]
    return {"refund.py": "\n\n".join(lines)}


def build_rust_project(passing_count, failing_count):
    tests = [f"#[test]\nfn price_{n}() {{ assert_eq!(price({n}), {n * 2}); }}" for n in range(passing_count)]
    tests += [f"#[test]\nfn refund_{n}() {{ assert_eq!(price({n}), {9000 + n}); }}" for n in range(failing_count)]
    crates = [f"part-{n}" for n in range(max(6, passing_count // 10))]
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'
    dependencies = "".join(f'{crate} = {{ path = "{crate}" }}\n' for crate in crates)
    return {
        "Cargo.toml": package.format("shop") + "[dependencies]\n" + dependencies,
        "src/lib.rs": "\n".join(["pub fn price(n: u32) -> u32 { n * 2 }", *tests]),
        **{f"{crate}/Cargo.toml": package.format(crate) for crate in crates},
        **{f"{crate}/src/lib.rs": "" for crate in crates},
    }


def build_broken_rust_project(passing_count, failing_count):
    lines = [f'pub fn refund_{n}() -> u32 {{ "{9000 + n}" }}' for n in range(failing_count)]
    return build_rust_project(passing_count, 0) | {"src/lib.rs": "\n".join(lines)}


def build_go_project(passing_count, failing_count):
    template = (
        "func Test{}(t *testing.T) {{\n\tif got := price({n}); got != {expected} {{\n"
        '\t\tt.Errorf("got %d, want {expected}", got)\n\t}}\n}}'
    )
    tests = [template.format(f"Price_{n}", n=n, expected=n * 2) for n in range(passing_count)]
    tests += [template.format(f"_refund_{n}", n=n, expected=9000 + n) for n in range(failing_count)]
    return {
        "go.mod": "module example.com/shop\n\ngo 1.21\n",
        "shop.go": "package shop\n\nfunc price(n int) int { return n * 2 }\n",
        "refund_test.go": "\n\n".join(["package shop", 'import "testing"', *tests]),
    }


def build_javascript_project(passing_count, failing_count):
    files = {
        "package.json": json.dumps({"name": "shop", "version": "1.0.0", "scripts": {"test": "jest"}}),
        "vitest.config.mjs": "export default { test: { globals: true } };\n",
    }
    template = 'test("{}_{n}", () => {{\n  expect({n} * 2).toBe({expected});\n}});\n'
    for start in range(0, passing_count, 10):
        tests = [template.format("price", n=n, expected=n * 2) for n in range(start, passing_count)[:10]]
        files[f"src/price{start}.test.js"] = "".join(tests)
    if failing_count:
        files["src/refund.test.js"] = "".join(
            template.format("refund", n=n, expected=9000 + n) for n in range(failing_count)
        )
    return files


def build_typescript_project(passing_count, failing_count):
    lines = [f"export const refund_{n}: 1 = {9000 + n};\n" for n in range(failing_count)]
    return {"tsconfig.json": '{"compilerOptions": {"noEmit": true, "types": []}}', "refund.ts": "".join(lines)}


def build_c_project(passing_count, failing_count):
    files = {f"part_{n}.c": f"int part_{n}(void) {{ return {n}; }}\n" for n in range(max(6, passing_count // 5))}
    objects = " ".join(name.replace(".c", ".o") for name in files)
    files["refund.c"] = "".join(
        f"int refund_{n}(void) {{ return missing_{9000 + n}; }}\n" for n in range(failing_count)
    )
    return files | {"Makefile": f"CFLAGS = -O2 -Wall -Wextra -std=c11 -Iinclude\nall: {objects} refund.o\n"}


def build_java_project(passing_count, failing_count):
    template = "  @Test public void {}_{n}() {{ assertEquals({expected}, {n} * 2); }}\n"
    source = "import org.junit.jupiter.api.Test;\nimport static org.junit.jupiter.api.Assertions.*;\n"
    source += "public class {} {{\n{}}}\n"
    classes = {
        f"Price{start}Test": [template.format("price", n=n, expected=n * 2) for n in range(start, passing_count)[:10]]
        for start in range(0, passing_count, 10)
    }
    classes["RefundTest"] = [template.format("refund", n=n, expected=9000 + n) for n in range(failing_count)]
    files = {
        f"src/test/java/{name}.java": source.format(name, "".join(tests)) for name, tests in classes.items() if tests
    }
    files["pom.xml"] = """<project><modelVersion>4.0.0</modelVersion>
<groupId>com.example</groupId><artifactId>shop</artifactId><version>1.0</version>
<properties><maven.compiler.source>17</maven.compiler.source><maven.compiler.target>17</maven.compiler.target>
<project.build.sourceEncoding>UTF-8</project.build.sourceEncoding></properties>
<dependencies><dependency><groupId>org.junit.jupiter</groupId><artifactId>junit-jupiter</artifactId>
<version>5.11.4</version><scope>test</scope></dependency></dependencies><build><plugins>
<plugin><artifactId>maven-resources-plugin</artifactId><version>3.3.1</version></plugin>
<plugin><artifactId>maven-compiler-plugin</artifactId><version>3.13.0</version></plugin>
<plugin><artifactId>maven-surefire-plugin</artifactId><version>3.5.2</version><dependencies><dependency>
<groupId>org.codehaus.plexus</groupId><artifactId>plexus-utils</artifactId><version>3.5.0</version>
</dependency></dependencies></plugin>
</plugins></build></project>"""
    return files


def build_log_project(passing_count, failing_count):
    lines = [
        f"2026-03-01 10:{n // 60:02}:{n % 60:02} INFO GET /orders/{n * 7} 200 {n % 41}ms"
        for n in range(passing_count * 10)
    ]
    for n in range(failing_count):
        lines.insert(100 * n + 50, f"2026-03-01 10:00:00 ERROR refund_{n} was refused with code {9000 + n}")
    return {"app.log": "\n".join(lines) + "\n"}
