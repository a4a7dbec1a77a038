SELECT o_orderdate, count(DISTINCT o_custkey) FROM orders GROUP BY o_orderdate
