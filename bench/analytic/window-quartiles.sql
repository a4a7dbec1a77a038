SELECT c_mktsegment, quartile, min(c_acctbal), max(c_acctbal)
FROM (SELECT c_mktsegment, c_acctbal, ntile(4) OVER (PARTITION BY c_mktsegment ORDER BY c_acctbal, c_custkey) AS quartile FROM customer)
GROUP BY c_mktsegment, quartile
