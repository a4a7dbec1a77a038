SELECT s_nationkey, count(*), sum(ps_supplycost)
FROM (SELECT ps_suppkey, ps_supplycost, dense_rank() OVER (PARTITION BY ps_partkey ORDER BY ps_supplycost) AS place FROM partsupp)
JOIN supplier ON s_suppkey = ps_suppkey
WHERE place = 1 GROUP BY s_nationkey
