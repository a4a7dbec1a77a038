-- Every part passes the three conditions on it, and hardly any finished order is recent. The estimate expects the
-- parts to narrow the lines down, when it is the orders that do.
SELECT n_name, count(*), sum(ps_supplycost * l_quantity)
FROM lineitem, part, partsupp, supplier, nation, orders
WHERE l_partkey = p_partkey AND ps_partkey = p_partkey AND ps_suppkey = s_suppkey AND s_nationkey = n_nationkey
  AND l_orderkey = o_orderkey
  AND p_brand LIKE 'Brand#%' AND substr(p_mfgr, 14) = substr(p_brand, 7, 1) AND p_mfgr LIKE 'Manu%'
  AND o_orderstatus = 'F' AND o_orderdate > DATE '1995-06-01'
GROUP BY n_name
