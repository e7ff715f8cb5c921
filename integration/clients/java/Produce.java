import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;

/** Produces the lines of standard input. Compiles against every kafka-clients from 0.8.2 on. */
public class Produce {
    public static void main(String[] args) throws Exception {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("key.serializer", "org.apache.kafka.common.serialization.ByteArraySerializer");
        settings.put("value.serializer", "org.apache.kafka.common.serialization.ByteArraySerializer");
        settings.put("compression.type", args[2]);
        for (int i = 3; i < args.length; i++) {
            String[] setting = args[i].split("=", 2);
            settings.put(setting[0], setting[1]);
        }
        KafkaProducer<byte[], byte[]> producer = new KafkaProducer<>(settings);
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = in.readLine()) != null; ) {
            if (line.startsWith("!")) { // the name of a method, such as flush, or count=METRIC
                call(producer, line.substring(1));
                continue;
            }
            String id = line.substring(0, 8);
            producer.send(new ProducerRecord<>(args[1], 0, null, line.getBytes()), (stored, error) ->
                System.out.println(error == null ? "ok " + id + " " + stored.offset() : "error " + id + " " + error));
        }
        producer.close();
    }

    private static void call(KafkaProducer<byte[], byte[]> producer, String method) throws Exception {
        if (method.startsWith("count=")) {
            String name = method.substring("count=".length());
            for (org.apache.kafka.common.Metric metric : producer.metrics().values()) {
                if (metric.metricName().name().equals(name) && metric.metricName().group().equals("producer-metrics")) {
                    Object total = org.apache.kafka.common.Metric.class.getMethod("metricValue").invoke(metric);
                    System.out.println(name + " " + ((Double) total).longValue());
                }
            }
            return;
        }
        try {
            KafkaProducer.class.getMethod(method).invoke(producer);
        } catch (java.lang.reflect.InvocationTargetException e) {
            System.out.println("failed " + method + " " + e.getCause());
        }
    }
}
