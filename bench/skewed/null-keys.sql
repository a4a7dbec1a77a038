-- Half of the outer side's keys are NULL.
SELECT count(*), count(c_acctbal), sum(o_totalprice)
FROM orders LEFT JOIN customer ON CASE WHEN o_orderkey % 2 = 0 THEN o_custkey END = c_custkey
