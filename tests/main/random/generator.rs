//! Makes a query from a seed. Each query has only one right answer.
//!
//! Every relation has the same columns, so any can be the input of any operator: `a` and `b` are integers with few
//! values that serve as keys, `c` is an integer with many, and `t` is text. All may be NULL.

pub struct Query {
    pub sql: String,
    /// Whether the query sets the order of its rows.
    pub ordered: bool,
}

pub fn query(seed: u64) -> Query {
    let mut generator = Generator::new(seed);
    let sql = generator.operator(2).sql;
    if generator.one_in(3) {
        let (order, limit) = (generator.total_order(), generator.pick(&["", " LIMIT 7", " LIMIT 20 OFFSET 3"]));
        return Query { sql: format!("SELECT * FROM ({sql}) q ORDER BY {order}{limit}"), ordered: true };
    }
    Query { sql, ordered: false }
}

struct Relation {
    sql: String,
    /// A rough guess, which serves only to keep joins of joins small.
    rows: usize,
}

const MAX_INPUT_ROWS: usize = 250;

/// The columns and source of each leaf, and its rows.
const LEAVES: &[(&str, usize)] = &[
    ("k AS a, n AS b, v AS c, s AS t FROM big WHERE id % 5 = 0", 120),
    ("n AS a, g AS b, id AS c, s AS t FROM big WHERE v < 150", 90),
    ("one_null AS a, k AS b, v AS c, stamp AS t FROM big WHERE id BETWEEN 380 AND 440", 60),
    ("k - 25 AS a, n AS b, x AS c, concat('m', g) AS t FROM mid", 120),
    ("n AS a, k - 30 AS b, id AS c, concat('longer-than-a-view-', g) AS t FROM mid", 120),
    ("k AS a, w / 10 AS b, w AS c, name AS t FROM small", 8),
    ("g AS a, g * 7 AS b, g * 100 AS c, region AS t FROM dim", 5),
    ("k AS a, v % 10 AS b, id AS c, concat('m', v % 5) AS t FROM hot WHERE id % 8 = 0", 100),
];

/// Leaves that match nothing. They are picked seldom, since an empty result shows little.
const BARREN_LEAVES: &[(&str, usize)] =
    &[("k AS a, v AS b, v AS c, s AS t FROM nulls", 20), ("k AS a, k AS b, v AS c, s AS t FROM empty", 0)];

pub struct Generator {
    state: u64,
    aliases: usize,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { state: seed, aliases: 0 }
    }

    /// SplitMix64, written out so that a seed means the same query whatever libraries are in use.
    pub fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn key(&mut self) -> &'static str {
        self.pick(&["a", "a", "b"])
    }

    /// Orders by every column, so rows that tie are identical.
    fn total_order(&mut self) -> String {
        let mut columns = ["a", "b", "c", "t"];
        columns.rotate_left(self.below(4));
        columns.map(|column| format!("{column}{}", self.pick(&["", "", " DESC", " NULLS FIRST"]))).join(", ")
    }

    /// A relation as an item of a FROM clause, and its alias.
    fn input(&mut self, depth: usize) -> (Relation, String) {
        let Relation { mut sql, mut rows } = if depth == 0 || self.one_in(3) {
            let leaves = if self.one_in(16) { BARREN_LEAVES } else { LEAVES };
            let (leaf, rows) = self.pick(leaves);
            Relation { sql: format!("SELECT {leaf}"), rows }
        } else {
            self.operator(depth - 1)
        };
        if rows > MAX_INPUT_ROWS {
            sql = format!("SELECT a, max(b) AS b, sum(c) % 1000 AS c, min(t) AS t FROM ({sql}) q GROUP BY a");
            rows = 50;
        }
        self.aliases += 1;
        let alias = format!("r{}", self.aliases);
        (Relation { sql: format!("({sql}) {alias}"), rows }, alias)
    }

    fn operator(&mut self, depth: usize) -> Relation {
        match self.below(12) {
            0..=4 => self.join(depth),
            5 | 6 => self.subquery(depth),
            7 | 8 => self.aggregate(depth),
            9 => self.set_operation(depth),
            10 => self.window(depth),
            _ => self.limit(depth),
        }
    }

    fn predicate(&mut self, r: &str) -> String {
        let key = self.key();
        match self.below(6) {
            0 => format!("{r}.{key} IS {}NULL", self.pick(&["", "NOT ", "NOT "])),
            1 => format!("{r}.{key} {} {}", self.pick(&["<", ">", "<>"]), self.below(40)),
            2 => format!("{r}.c % 3 <> {}", self.below(3)),
            3 => format!("{r}.{key} IN (0, 3, 7, {})", self.below(50)),
            4 => format!("{r}.t NOT LIKE '%{}'", self.below(5)),
            _ => format!("coalesce({r}.{key}, 0) < {}", self.below(50)),
        }
    }

    fn condition(&mut self, left: &str, right: &str) -> String {
        let (x, y) = (format!("{left}.{}", self.key()), format!("{right}.{}", self.key()));
        let keys = match self.below(12) {
            0 | 1 => format!("({x} IS NOT DISTINCT FROM {y})"),
            2 => format!("{x} = {y} AND {left}.c % 2 = {right}.c % 2"),
            3 => format!("coalesce({x}, 3) = {y} + {}", self.below(2)),
            4 => format!("{x} BETWEEN {y} AND {y} + 1"),
            _ => format!("{x} = {y}"),
        };
        match self.below(8) {
            0 => format!("{keys} AND {left}.c < {right}.c"),
            1 => format!("{keys} AND {}", self.predicate(left)),
            2 => format!("{keys} AND {}", self.predicate(right)),
            _ => keys,
        }
    }

    /// Up to four inputs in one FROM clause, each joined to any of those before it.
    fn join(&mut self, depth: usize) -> Relation {
        let (Relation { sql: mut from, mut rows }, first) = self.input(depth);
        let mut visible = vec![first];
        for position in 0..self.pick(&[1, 1, 2, 3]) {
            if rows > 4 * MAX_INPUT_ROWS {
                break;
            }
            let (input, alias) = self.input(if position == 0 { depth } else { 0 });
            let partner = self.pick(&visible);
            let kinds = ["LEFT", "LEFT", "RIGHT", "FULL", "LEFT SEMI", "LEFT ANTI", "RIGHT SEMI", "RIGHT ANTI"];
            let kind = if self.one_in(3) { "INNER" } else { self.pick(&kinds) };
            from = format!("{from} {kind} JOIN {} ON {}", input.sql, self.condition(&partner, &alias));
            match kind {
                "LEFT SEMI" | "LEFT ANTI" => {}
                "RIGHT SEMI" | "RIGHT ANTI" => (visible, rows) = (vec![alias], input.rows),
                _ => {
                    visible.push(alias);
                    rows = (rows * input.rows / 25).max(rows).max(input.rows);
                }
            }
        }
        let [a, b, c, d, t, filtered] = [(); 6].map(|()| self.pick(&visible));
        let (a_key, b_key) = (self.key(), self.key());
        let filter = if self.one_in(4) { format!(" WHERE {}", self.predicate(&filtered)) } else { String::new() };
        let columns = format!("{a}.{a_key} AS a, {b}.{b_key} AS b, {c}.c + coalesce({d}.b, 1) AS c, {t}.t AS t");
        Relation { sql: format!("SELECT {columns} FROM {from}{filter}"), rows }
    }

    fn subquery(&mut self, depth: usize) -> Relation {
        let ((outer, o), (Relation { sql: inner, .. }, i)) = (self.input(depth), self.input(depth));
        let (x, y, not) = (self.key(), self.key(), self.pick(&["", "NOT "]));
        let test = match self.below(6) {
            0 | 1 => format!("{not}EXISTS (SELECT 1 FROM {inner} WHERE {})", self.condition(&o, &i)),
            2 => format!("{o}.{x} {not}IN (SELECT {i}.{y} FROM {inner})"),
            3 => format!("{o}.{x} {not}IN (SELECT {i}.{y} FROM {inner} WHERE {})", self.predicate(&i)),
            4 => format!("{o}.c > (SELECT {}({i}.c) FROM {inner})", self.pick(&["avg", "min", "count"])),
            _ => {
                let function = self.pick(&["max", "count"]);
                format!("{o}.c >= (SELECT {function}({i}.c) FROM {inner} WHERE {i}.{y} = {o}.{x})")
            }
        };
        let alternative = if self.one_in(4) { format!(" OR {}", self.predicate(&o)) } else { String::new() };
        Relation { sql: format!("SELECT * FROM {} WHERE {test}{alternative}", outer.sql), rows: outer.rows }
    }

    fn aggregate(&mut self, depth: usize) -> Relation {
        let (Relation { sql: from, rows }, _) = self.input(depth);
        let c = self.pick(&["sum(c)", "count(*)", "max(c)", "count(DISTINCT c)", "sum(c) FILTER (WHERE b > 2)"]);
        let sql = match self.below(7) {
            0 => format!("SELECT min(a) AS a, count(b) % 20 AS b, {c} AS c, max(t) AS t FROM {from}"),
            1 => format!("SELECT DISTINCT a, b, c % 2 AS c, t FROM {from}"),
            2 => format!(
                "SELECT a, b, {c} AS c, min(t) AS t FROM {from} GROUP BY {}(a, b)",
                self.pick(&["ROLLUP", "CUBE"])
            ),
            3 => format!("SELECT a, b, {c} AS c, min(t) AS t FROM {from} GROUP BY b, a"),
            4 => format!("SELECT min(a) AS a, max(b) AS b, {c} AS c, t FROM {from} GROUP BY t"),
            5 => format!("SELECT max(a) AS a, b, {c} AS c, max(t) AS t FROM {from} GROUP BY b HAVING count(*) > 1"),
            _ => format!("SELECT a, count(b) AS b, {c} AS c, max(t) AS t FROM {from} GROUP BY a"),
        };
        Relation { sql, rows }
    }

    fn set_operation(&mut self, depth: usize) -> Relation {
        let ((left, _), (right, _)) = (self.input(depth), self.input(depth));
        let operation = self.pick(&["UNION ALL", "UNION ALL", "UNION ALL", "UNION", "INTERSECT", "EXCEPT"]);
        // Whole rows of different inputs are seldom equal.
        let columns = if operation == "UNION ALL" { "*" } else { "a, b % 2 AS b, c % 2 AS c, 'set' AS t" };
        let sql = format!("SELECT {columns} FROM {} {operation} SELECT {columns} FROM {}", left.sql, right.sql);
        Relation { sql, rows: left.rows + right.rows }
    }

    fn window(&mut self, depth: usize) -> Relation {
        let (Relation { sql: from, rows }, _) = self.input(depth);
        let partition = self.pick(&["", "PARTITION BY a", "PARTITION BY b", "PARTITION BY b, a"]);
        let call = match self.below(4) {
            0 => format!("row_number() OVER ({partition} ORDER BY {})", self.total_order()),
            1 => format!("rank() OVER ({partition} ORDER BY c)"),
            2 => format!("sum(c) OVER ({partition} ORDER BY t)"),
            _ => format!("count(b) OVER ({partition})"),
        };
        Relation { sql: format!("SELECT a, b, CAST({call} AS BIGINT) AS c, t FROM {from}"), rows }
    }

    fn limit(&mut self, depth: usize) -> Relation {
        let (Relation { sql: from, .. }, alias) = self.input(depth);
        let (filter, order) = (self.predicate(&alias), self.total_order());
        let (rows, offset) = (1 + self.below(40), self.pick(&[0, 0, 2]));
        Relation {
            sql: format!("SELECT * FROM {from} WHERE {filter} ORDER BY {order} LIMIT {rows} OFFSET {offset}"),
            rows,
        }
    }
}
