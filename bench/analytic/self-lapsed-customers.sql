SELECT count(DISTINCT o_custkey) FROM orders early WHERE o_orderdate < DATE '1993-01-01'
AND NOT EXISTS (SELECT 1 FROM orders late WHERE late.o_custkey = early.o_custkey AND late.o_orderdate >= DATE '1997-06-01')
