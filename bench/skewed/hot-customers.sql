-- Five customers hold a quarter of the orders, and the grouping is by the join's key.
SELECT max(orders), max(spent) FROM (
    SELECT c_custkey, count(o_orderkey) AS orders, sum(o_totalprice) AS spent
    FROM customer JOIN orders ON c_custkey = o_custkey GROUP BY c_custkey)
