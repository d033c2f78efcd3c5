import java.io.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.io.*;
import org.apache.hadoop.mapred.*;
import org.apache.hadoop.util.ReflectionUtils;

/**
 * Has Hadoop read each file in a folder, in splits. It prints the records to NAME.txt, and writes
 * them again, with the same classes and compression, to NAME.hadoop.
 */
public class SequenceFiles {
  public static void main(String[] args) throws Exception {
    JobConf conf = new JobConf(new Configuration());
    conf.setClass("fs.file.impl", RawLocalFileSystem.class, org.apache.hadoop.fs.FileSystem.class);
    for (File file : new File(args[0]).listFiles()) {
      Path path = new Path(file.getPath());
      try (SequenceFile.Reader header = new SequenceFile.Reader(conf, SequenceFile.Reader.file(path));
          Writer text = Files.newBufferedWriter(new File(file + ".txt").toPath(), StandardCharsets.UTF_8);
          SequenceFile.Writer copy = SequenceFile.createWriter(conf,
              SequenceFile.Writer.file(path.suffix(".hadoop")),
              SequenceFile.Writer.keyClass(header.getKeyClass()),
              SequenceFile.Writer.valueClass(header.getValueClass()),
              SequenceFile.Writer.compression(header.getCompressionType(), header.getCompressionCodec()))) {
        long step = file.length() / 3 + 1;
        for (long start = 0; start < file.length(); start += step) {
          FileSplit split = new FileSplit(path, start, step, new String[0]);
          RecordReader<Object, Object> reader = new SequenceFileRecordReader<>(conf, split);
          Object key = create(header.getKeyClass(), conf), value = create(header.getValueClass(), conf);
          while (reader.next(key, value)) {
            text.write(key + "\t" + value + "\n");
            copy.append(key, value);
          }
          reader.close();
        }
      }
    }
  }

  static Object create(Class<?> type, Configuration conf) {
    return type == NullWritable.class ? NullWritable.get() : ReflectionUtils.newInstance(type, conf);
  }
}
