import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Properties;
import java.util.Set;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;

/**
 * Prints records read in a share group: BOOTSTRAP TOPIC COUNT [NAME=VALUE ...]. A share group delivers at least once, so
 * an offset is printed only the first time.
 */
public class ShareConsume {
    public static void main(String[] args) throws Exception {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("group.id", args[1]);
        settings.put("key.deserializer", "org.apache.kafka.common.serialization.StringDeserializer");
        settings.put("value.deserializer", "org.apache.kafka.common.serialization.StringDeserializer");
        for (int i = 3; i < args.length; i++) {
            String[] setting = args[i].split("=", 2);
            settings.put(setting[0], setting[1]);
        }
        KafkaShareConsumer<String, String> consumer = new KafkaShareConsumer<>(settings);
        consumer.subscribe(List.of(args[1]));
        Set<Long> offsets = new HashSet<>();
        while (offsets.size() < Integer.parseInt(args[2])) {
            try {
                for (ConsumerRecord<String, String> record : consumer.poll(Duration.ofMillis(200))) {
                    if (offsets.add(record.offset())) {
                        System.out.println("record " + record.value());
                    }
                }
            } catch (RuntimeException e) {
                System.out.println("error " + e);
                Thread.sleep(100);
            }
        }
        consumer.close();
    }
}
