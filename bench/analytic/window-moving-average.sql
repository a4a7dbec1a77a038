SELECT count(*), sum(CASE WHEN o_totalprice > 2 * recent THEN 1 ELSE 0 END)
FROM (SELECT o_totalprice, avg(o_totalprice) OVER (PARTITION BY o_custkey ORDER BY o_orderdate, o_orderkey ROWS BETWEEN 3 PRECEDING AND 1 PRECEDING) AS recent FROM orders)
