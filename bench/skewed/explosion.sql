-- Five parts have 100,000 suppliers and a thousand of these lines each. No bucket is large, but theirs make
-- a hundred million pairs.
SELECT count(*), sum(ps_supplycost), max(l_extendedprice)
FROM partsupp JOIN lineitem ON ps_partkey = l_partkey
WHERE l_quantity = 1 AND l_discount = 0 AND l_tax < 0.03
