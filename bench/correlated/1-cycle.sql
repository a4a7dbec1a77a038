-- A phone number's prefix is its nation's, so three conditions that look independent are one.
-- The estimate then makes customers and suppliers so few that pairing them by nation looks free.
SELECT count(*), sum(l_extendedprice)
FROM customer, supplier, orders, lineitem
WHERE c_nationkey = s_nationkey AND c_custkey = o_custkey AND o_orderkey = l_orderkey AND l_suppkey = s_suppkey
  AND c_nationkey = 7 AND c_phone LIKE '17-%' AND substr(c_phone, 1, 2) = '17' AND c_acctbal > 9750
  AND s_nationkey = 7 AND s_phone LIKE '17-%' AND substr(s_phone, 1, 2) = '17'
