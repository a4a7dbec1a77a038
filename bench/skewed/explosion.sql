-- Twenty parts have 100,000 suppliers each. No bucket is large, but a few make hundreds of times the usual pairs.
SELECT count(*), sum(ps_supplycost), max(l_quantity)
FROM partsupp JOIN lineitem ON ps_partkey = l_partkey
WHERE l_linenumber > 1 AND l_linenumber < 4
