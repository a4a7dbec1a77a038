SELECT a.o_orderpriority, count(*) FROM orders a JOIN orders b
ON a.o_custkey = b.o_custkey AND a.o_orderdate = b.o_orderdate AND a.o_orderkey < b.o_orderkey GROUP BY 1
