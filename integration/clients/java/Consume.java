import java.lang.reflect.InvocationTargetException;
import java.time.Duration;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** Prints records read in a group: BOOTSTRAP TOPIC COUNT [NAME=VALUE ...]. Compiles against every kafka-clients from 0.10 on. */
public class Consume {
    public static void main(String[] args) throws Exception {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("group.id", args[1]);
        settings.put("auto.offset.reset", "earliest");
        settings.put("key.deserializer", "org.apache.kafka.common.serialization.StringDeserializer");
        settings.put("value.deserializer", "org.apache.kafka.common.serialization.StringDeserializer");
        for (int i = 3; i < args.length; i++) {
            String[] setting = args[i].split("=", 2);
            settings.put(setting[0], setting[1]);
        }
        KafkaConsumer<String, String> consumer = new KafkaConsumer<>(settings);
        consumer.subscribe(List.of(args[1]));
        for (int left = Integer.parseInt(args[2]); left > 0; ) {
            try {
                for (ConsumerRecord<?, ?> record : poll(consumer)) {
                    System.out.println("record " + record.value());
                    left--;
                }
            } catch (InvocationTargetException e) {
                System.out.println("error " + e.getCause());
                Thread.sleep(100);
            }
        }
        consumer.close();
    }

    private static ConsumerRecords<?, ?> poll(KafkaConsumer<?, ?> consumer) throws Exception {
        try {
            return (ConsumerRecords<?, ?>) KafkaConsumer.class.getMethod("poll", Duration.class).invoke(consumer, Duration.ofMillis(200));
        } catch (NoSuchMethodException before2) {
            return (ConsumerRecords<?, ?>) KafkaConsumer.class.getMethod("poll", long.class).invoke(consumer, 200L);
        }
    }
}
