SELECT o_orderpriority, count(*), max(o_orderkey - previous)
FROM (SELECT o_orderpriority, o_orderkey, lag(o_orderkey) OVER (PARTITION BY o_clerk ORDER BY o_orderkey) AS previous FROM orders)
GROUP BY o_orderpriority
