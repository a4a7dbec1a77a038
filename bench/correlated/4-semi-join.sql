-- A line is open exactly when it ships after mid-1995, so hardly any is both open and early, though the estimate
-- expects a large share. And the conditions on suppliers repeat each other. The EXISTS should come first.
SELECT count(*), sum(o_totalprice)
FROM orders, customer, supplier
WHERE o_custkey = c_custkey AND c_nationkey = s_nationkey
  AND s_phone LIKE '1%' AND s_nationkey < 10 AND substr(s_name, 1, 8) = 'Supplier' AND s_name LIKE 'Supp%'
  AND s_acctbal > 9985 AND s_address LIKE '%_'
  AND EXISTS (SELECT 1 FROM lineitem
              WHERE l_orderkey = o_orderkey AND l_linestatus = 'O' AND l_shipdate < DATE '1995-06-19')
