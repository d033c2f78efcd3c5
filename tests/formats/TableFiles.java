import java.io.File;
import java.io.PrintWriter;
import org.apache.avro.file.*;
import org.apache.avro.generic.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.orc.*;

/** Prints each Avro or ORC file of a folder to NAME.txt, and writes it again as NAME.java. */
class TableFiles {
  public static void main(String[] arguments) throws Exception {
    for (File file : new File(arguments[0]).listFiles()) {
      try (var text = new PrintWriter(file + ".txt", "UTF-8")) {
        if (file.getName().endsWith(".avro")) avro(file, text);
        else orc(file, text);
      }
    }
  }

  static void avro(File file, PrintWriter text) throws Exception {
    try (var reader = new DataFileReader<Object>(file, new GenericDatumReader<>());
        var writer = new DataFileWriter<Object>(new GenericDatumWriter<>())) {
      new org.apache.avro.Schema.Parser().parse(reader.getMetaString("avro.schema"));
      writer.setCodec(CodecFactory.fromString(reader.getMetaString("avro.codec")));
      writer.create(reader.getSchema(), new File(file + ".java"));
      for (Object record : reader) {
        text.println(record);
        writer.append(record);
      }
    }
  }

  static void orc(File file, PrintWriter text) throws Exception {
    var settings = new Configuration();
    settings.set("orc.stripe.row.count", "1024");
    var reading = OrcFile.readerOptions(settings).useUTCTimestamp(true);
    var reader = OrcFile.createReader(new Path(file.toString()), reading);
    var options = OrcFile.writerOptions(settings).useUTCTimestamp(true);
    options.setSchema(reader.getSchema()).compress(reader.getCompressionKind());
    var batch = reader.getSchema().createRowBatch();
    try (var rows = reader.rows();
        var writer = OrcFile.createWriter(new Path(file + ".java"), options)) {
      while (rows.nextBatch(batch)) {
        for (int row = 0; row < batch.size; row++) {
          var line = new StringBuilder();
          for (var column : batch.cols) column.stringifyValue(line.append(' '), row);
          text.println(line);
        }
        writer.addRowBatch(batch);
      }
    }
  }
}
