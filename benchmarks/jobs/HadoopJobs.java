import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.Arrays;
import java.util.StringTokenizer;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.Reducer;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.input.KeyValueTextInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;
import org.apache.hadoop.mapreduce.lib.partition.InputSampler;
import org.apache.hadoop.mapreduce.lib.partition.TotalOrderPartitioner;
import org.apache.hadoop.mapreduce.lib.reduce.IntSumReducer;

/** Runs a job for each line of "name, input, output" on stdin, and prints whether it succeeded. */
public class HadoopJobs {
  public static class Words extends Mapper<LongWritable, Text, Text, IntWritable> {
    private final Text word = new Text();
    private final IntWritable one = new IntWritable(1);

    @Override
    protected void map(LongWritable offset, Text line, Context out)
        throws IOException, InterruptedException {
      for (var words = new StringTokenizer(line.toString()); words.hasMoreTokens(); ) {
        word.set(words.nextToken());
        out.write(word, one);
      }
    }
  }

  public static class Visits extends Mapper<Text, Text, Text, LongWritable> {
    private final LongWritable time = new LongWritable();

    @Override
    protected void map(Text user, Text rest, Context out) throws IOException, InterruptedException {
      String fields = rest.toString();
      time.set(Long.parseLong(fields, 0, fields.indexOf('\t'), 10));
      out.write(user, time);
    }
  }

  public static class Sessions extends Reducer<Text, LongWritable, Text, LongWritable> {
    private static final long GAP = 30 * 60;
    private final LongWritable result = new LongWritable();
    private long[] times = new long[64];

    @Override
    protected void reduce(Text user, Iterable<LongWritable> visits, Context out)
        throws IOException, InterruptedException {
      int count = 0;
      for (LongWritable visit : visits) {
        if (count == times.length) times = Arrays.copyOf(times, 2 * count);
        times[count++] = visit.get();
      }
      Arrays.sort(times, 0, count);
      long sessions = 1;
      for (int i = 1; i < count; i++) {
        if (times[i] - times[i - 1] > GAP) sessions++;
      }
      result.set(sessions);
      out.write(user, result);
    }
  }

  static Configuration tuned(int cores, String scratch) {
    var conf = new Configuration();
    conf.set("hadoop.tmp.dir", scratch);
    conf.set("mapreduce.jobtracker.staging.root.dir", scratch + "/staging");
    conf.setInt("mapreduce.local.map.tasks.maximum", cores);
    conf.setInt("mapreduce.local.reduce.tasks.maximum", cores);
    conf.setInt("mapreduce.job.reduces", cores);
    conf.setLong("mapreduce.input.fileinputformat.split.minsize", 128 << 20);
    conf.setInt("mapreduce.task.io.sort.mb", 256); // one spill a map
    conf.setFloat("mapreduce.map.sort.spill.percent", 0.99f);
    conf.setInt("mapreduce.task.io.sort.factor", 100);
    conf.setLong("mapreduce.reduce.memory.totalbytes", Runtime.getRuntime().maxMemory() / cores);
    conf.setFloat("mapreduce.reduce.input.buffer.percent", 0.7f); // reduce from memory
    conf.setInt("io.file.buffer.size", 128 << 10);
    conf.setInt("mapreduce.client.completion.pollinterval", 20);
    return conf;
  }

  static boolean run(Configuration conf, String name, Path input, Path output) throws Exception {
    Job job = Job.getInstance(conf, name);
    FileInputFormat.addInputPath(job, input);
    FileOutputFormat.setOutputPath(job, output);
    job.setOutputKeyClass(Text.class);
    switch (name) {
      case "wordcount" -> {
        job.setMapperClass(Words.class);
        job.setCombinerClass(IntSumReducer.class);
        job.setReducerClass(IntSumReducer.class);
        job.setOutputValueClass(IntWritable.class);
      }
      case "sessions" -> {
        job.setInputFormatClass(KeyValueTextInputFormat.class);
        job.setMapperClass(Visits.class);
        job.setReducerClass(Sessions.class);
        job.setOutputValueClass(LongWritable.class);
      }
      case "sort" -> {
        job.setInputFormatClass(KeyValueTextInputFormat.class);
        job.setOutputValueClass(Text.class);
        job.setPartitionerClass(TotalOrderPartitioner.class);
        TotalOrderPartitioner.setPartitionFile(job.getConfiguration(), output.suffix(".bounds"));
        InputSampler.writePartitionFile(job, new InputSampler.SplitSampler<Text, Text>(10_000));
      }
      default -> throw new IllegalArgumentException("No job is called " + name);
    }
    return job.waitForCompletion(false);
  }

  public static void main(String[] args) throws Exception {
    Configuration conf = tuned(Integer.parseInt(args[0]), args[1]);
    var requests = new BufferedReader(new InputStreamReader(System.in));
    for (String request; (request = requests.readLine()) != null; ) {
      String[] fields = request.split("\t");
      System.out.println(run(conf, fields[0], new Path(fields[1]), new Path(fields[2])));
    }
  }
}
