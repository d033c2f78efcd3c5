"""The built-in jobs. Each is a function from its parameters to a Job."""

BUILT_INS = {
    "wordcount": "rayreduce.jobs.text:wordcount",
    "grep": "rayreduce.jobs.text:grep",
    "sort": "rayreduce.jobs.text:sort",
    "teragen": "rayreduce.jobs.tera:teragen",
    "terasort": "rayreduce.jobs.tera:terasort",
    "teravalidate": "rayreduce.jobs.tera:teravalidate",
}
